//! The HTTP connections to an object store, with their time-outs and retries.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hydrofoil_conf::{PropertyReader, Result};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{ClientConfigKey, ClientOptions, RetryConfig};
use parking_lot::Mutex;
use url::Url;

use crate::cloud::http::{CONNECT_TIMEOUT, DEFAULT_TIMEOUT, store_retries};

/// How one service's requests are sent. Its clones share connections, whatever their bucket and credentials.
#[derive(Debug, Clone)]
pub struct Transport {
    timeout: Duration,
    pools: Arc<Mutex<HashMap<PoolKey, HttpClient>>>,
}

type PoolKey = [Option<String>; 2];

impl Transport {
    pub fn from_properties(properties: &mut PropertyReader, timeout_key: &'static str) -> Result<Self> {
        let timeout = crate::read_timeout(properties, timeout_key)?.unwrap_or(DEFAULT_TIMEOUT);
        Ok(Self { timeout, pools: Arc::default() })
    }

    /// Plain HTTP is allowed only if one of `endpoints` asks for it.
    pub fn options<'a>(&self, endpoints: impl IntoIterator<Item = &'a Url>) -> ClientOptions {
        ClientOptions::new()
            .with_allow_http(endpoints.into_iter().any(|endpoint| endpoint.scheme() == "http"))
            .with_connect_timeout(CONNECT_TIMEOUT.min(self.timeout))
            .with_timeout(self.timeout)
    }

    pub fn retries(&self) -> RetryConfig {
        store_retries(self.timeout)
    }
}

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let key =
            [ClientConfigKey::AllowHttp, ClientConfigKey::ConnectTimeout].map(|key| options.get_config_value(&key));
        let mut pools = self.pools.lock();
        if let Some(client) = pools.get(&key) {
            return Ok(client.clone());
        }
        let client = HttpClient::new(WholeListings(ReqwestConnector::default().connect(options)?));
        pools.insert(key, client.clone());
        Ok(client)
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
