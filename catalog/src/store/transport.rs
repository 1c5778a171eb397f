//! The HTTP connections to an object store, with their time-outs and retries.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hydrofoil_conf::{PropertyReader, Result};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions, RetryConfig};
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::Url;

use crate::cloud::http::{DEFAULT_TIMEOUT, client_builder, store_retries};

/// How one service's requests are sent. Its clones share connections, whatever their bucket and credentials.
#[derive(Debug, Clone)]
pub struct Transport {
    timeout: Duration,
    /// By whether they allow plain HTTP.
    pools: Arc<Mutex<HashMap<bool, HttpClient>>>,
}

impl Transport {
    pub fn from_properties(properties: &mut PropertyReader, timeout_key: &'static str) -> Result<Self> {
        let timeout = crate::read_timeout(properties, timeout_key)?.unwrap_or(DEFAULT_TIMEOUT);
        Ok(Self { timeout, pools: Arc::default() })
    }

    /// Plain HTTP is allowed only if one of `endpoints` asks for it.
    pub fn options<'a>(&self, endpoints: impl IntoIterator<Item = &'a Url>) -> ClientOptions {
        ClientOptions::new().with_allow_http(endpoints.into_iter().any(|endpoint| endpoint.scheme() == "http"))
    }

    pub fn retries(&self) -> RetryConfig {
        store_retries(self.timeout)
    }
}

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let allows_http = options.get_config_value(&ClientConfigKey::AllowHttp).is_some_and(|value| value == "true");
        let mut pools = self.pools.lock();
        if let Some(client) = pools.get(&allows_http) {
            return Ok(client.clone());
        }
        // The library's own client follows redirects, and sends session tokens and signed URLs along.
        let builder = client_builder(self.timeout).https_only(!allows_http).http1_only();
        let client = builder.no_gzip().no_brotli().no_zstd().no_deflate().dns_resolver(Arc::new(AnyAddress)).build();
        let client = client.map_err(|error| object_store::Error::Generic { store: "HTTP", source: error.into() })?;
        Ok(pools.entry(allows_http).or_insert(HttpClient::new(WholeListings(HttpClient::new(client)))).clone())
    }
}

/// Spreads connections over a store's addresses, as each has its own bandwidth.
struct AnyAddress;

impl Resolve for AnyAddress {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let mut addresses: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            addresses.shuffle(&mut rand::rng());
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

/// The library resumes a download that breaks off, but not a listing. Read here, that is a request that it repeats.
#[derive(Debug)]
struct WholeListings(HttpClient);

#[async_trait]
impl HttpService for WholeListings {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let mut query = request.uri().query().unwrap_or_default().split('&');
        let is_listing = query.any(|pair| matches!(pair, "list-type=2" | "comp=list"));
        let response = self.0.execute(request).await?;
        if !is_listing {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = body.bytes().await.map_err(|error| HttpError::new(HttpErrorKind::Interrupted, error))?;
        Ok(HttpResponse::from_parts(head, body.into()))
    }
}
