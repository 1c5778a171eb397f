//! Credentials that an Iceberg REST catalog hands out for one table.
//!
//! They are picked for each request, below the byte cache. So they are renewed in the middle of a read, cache keys do
//! not depend on them, and a read that the cache can answer needs none.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use hydrofoil_conf::{Properties, Result};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult,
};
use url::Url;

use super::remote::{Remote, Service, explain, has_status, is_denied, is_replaced};
use super::{Location, Stores};
use crate::cloud::{Lease, through_store};

/// Asks the catalog for new credentials.
#[async_trait]
pub trait Vendor: Send + Sync {
    async fn vend(&self) -> Result<Grant>;
}

/// Iceberg's storage properties for a table.
pub struct Grant {
    pub general: Properties,
    /// For the locations that start with a prefix. The longest prefix wins.
    pub by_prefix: Vec<(String, Properties)>,
}

pub struct Vending {
    vendor: Box<dyn Vendor>,
    grant: Lease<Grant>,
    /// Identifies the table and whom the catalog takes us for.
    rights: String,
}

impl Vending {
    pub fn new(vendor: Box<dyn Vendor>, rights: String) -> Self {
        Self { vendor, grant: Lease::default(), rights }
    }

    /// Takes credentials that came unasked.
    pub fn accept(&self, grant: Grant) {
        let lifetime = grant.lifetime();
        self.grant.set(grant, lifetime);
    }

    async fn current(&self, refused: Option<&Arc<Grant>>) -> Result<Arc<Grant>> {
        let fetch = async {
            let grant = self.vendor.vend().await?;
            let lifetime = grant.lifetime();
            Ok((grant, lifetime))
        };
        self.grant.get(refused, fetch).await.map_err(|error| error.context("its vended credentials were not renewed"))
    }
}

impl Grant {
    fn lifetime(&self) -> Option<Duration> {
        let properties = self.by_prefix.iter().flat_map(|(_, config)| config).chain(&self.general);
        let expiries = properties.filter(|(key, _)| key.contains("token-expires-at"));
        let earliest_ms = expiries.filter_map(|(_, value)| value.parse().ok()).min()?;
        Some(Duration::from_millis(earliest_ms).saturating_sub(SystemTime::now().duration_since(UNIX_EPOCH).ok()?))
    }

    fn properties(&self, file: &Location) -> Properties {
        let file = file.to_string();
        // A prefix may be only a scheme, or spell the scheme in another way.
        let spelt_as_ours = |prefix: &str| match Location::parse(prefix) {
            Ok(folder) if prefix.ends_with('/') => folder.join("").to_string(),
            Ok(location) => location.to_string(),
            Err(_) => prefix.to_owned(),
        };
        let matching = self.by_prefix.iter().filter(|(prefix, _)| file.starts_with(&spelt_as_ours(prefix)));
        let Some((_, specific)) = matching.max_by_key(|(prefix, _)| prefix.len()) else { return self.general.clone() };
        // A session token is of use only with the keys that it came with.
        let general = self.general.iter().filter(|(key, _)| !key.ends_with("-token"));
        general.chain(specific).map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

impl Stores {
    /// These stores as one table sees them. Where the catalog vends nothing, their own credentials are used.
    pub fn with_vending(&self, vending: &Arc<Vending>) -> Self {
        let vended =
            |own: &Arc<Remote>| Arc::new(Remote::new(Arc::new(Vended { own: own.clone(), vending: vending.clone() })));
        Self { clouds: self.clouds.each_ref().map(vended), recipe: None, ..self.clone() }
    }
}

#[derive(Clone)]
struct Vended {
    own: Arc<Remote>,
    vending: Arc<Vending>,
}

impl Service for Vended {
    fn connect(&self, store: &Arc<str>) -> object_store::Result<Arc<dyn ObjectStore>> {
        Ok(Arc::new(VendedStore { service: self.clone(), store: store.clone() }))
    }

    fn rights(&self) -> Vec<&str> {
        [vec![self.vending.rights.as_str()], self.own.service.rights()].concat()
    }

    fn secrets(&self) -> Vec<&str> {
        self.own.service.secrets()
    }

    fn endpoint(&self) -> Option<&Url> {
        self.own.service.endpoint()
    }

    fn advice(&self, code: Option<&str>, is_denied: bool) -> String {
        self.own.service.advice(code, is_denied)
    }

    fn with_vended(&self, store: &str, config: &Properties) -> Result<Option<Arc<dyn Service>>> {
        self.own.service.with_vended(store, config)
    }
}

/// It only gets files, as an Iceberg table names them all.
struct VendedStore {
    service: Vended,
    store: Arc<str>,
}

#[async_trait]
impl ObjectStore for VendedStore {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> object_store::Result<GetResult> {
        let file = Location { store: self.store.clone(), path: path.to_string() };
        let mut refused = None;
        loop {
            let grant = self.service.vending.current(refused.as_ref()).await.map_err(through_store)?;
            let vended = self.service.with_vended(&self.store, &grant.properties(&file)).map_err(through_store)?;
            let Some(vended) = vended else {
                return self.service.own.client(&self.store).map_err(through_store)?.get_opts(path, options).await;
            };
            let error = match get_all(&*vended, &self.store, path, options.clone()).await {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            // S3 answers an expired token with 400.
            let is_refusal = is_denied(&error) || has_status(&error, 400);
            if is_refusal && refused.replace(grant).is_none() {
                continue;
            }
            let advice =
                is_refusal.then_some("the credentials that the catalog vends were refused, so check its grants");
            let source = Box::new(explain(&*vended, &error, advice));
            return Err(match error {
                object_store::Error::NotFound { path, .. } => object_store::Error::NotFound { path, source },
                _ if is_replaced(&error) => object_store::Error::Precondition { path: file.path, source },
                _ => through_store(*source),
            });
        }
    }

    async fn put_opts(&self, _: &Path, _: PutPayload, _: PutOptions) -> object_store::Result<PutResult> {
        Err(only_gets())
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> object_store::Result<Box<dyn MultipartUpload>> {
        Err(only_gets())
    }

    fn delete_stream(
        &self,
        _: BoxStream<'static, object_store::Result<Path>>,
    ) -> BoxStream<'static, object_store::Result<Path>> {
        stream::iter([Err(only_gets())]).boxed()
    }

    fn list(&self, _: Option<&Path>) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
        stream::iter([Err(only_gets())]).boxed()
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> object_store::Result<ListResult> {
        Err(only_gets())
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> object_store::Result<()> {
        Err(only_gets())
    }
}

/// With the body, since a download that breaks off is resumed with credentials that may have expired meanwhile.
async fn get_all(
    service: &dyn Service,
    store: &Arc<str>,
    path: &Path,
    options: GetOptions,
) -> object_store::Result<GetResult> {
    let result = service.connect(store)?.get_opts(path, options.clone()).await?;
    if options.head {
        return Ok(result);
    }
    let (meta, range, attributes) = (result.meta.clone(), result.range.clone(), result.attributes.clone());
    let payload = GetResultPayload::Stream(stream::iter([Ok(result.bytes().await?)]).boxed());
    Ok(GetResult { payload, meta, range, attributes })
}

fn only_gets() -> object_store::Error {
    through_store(hydrofoil_conf::Error::internal("vended credentials are used only to get files"))
}

impl fmt::Display for VendedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} with vended credentials", self.store)
    }
}

impl fmt::Debug for VendedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::properties;

    #[test]
    fn the_longest_prefix_gives_the_credentials() {
        let keys = |id| properties(&[("s3.access-key-id", id)]);
        let grant = Grant {
            general: properties(&[("s3.access-key-id", "general"), ("s3.session-token", "of general")]),
            by_prefix: vec![("s3a://lake/t/".to_owned(), keys("table")), ("s3".to_owned(), keys("scheme"))],
        };
        let of = |file| grant.properties(&Location::parse(file).unwrap());
        assert_eq!(of("s3://lake/t/data"), keys("table"));
        assert_eq!(of("s3://lake/tt/data"), keys("scheme"));
        assert_eq!(of("gs://lake/t/data"), grant.general);
    }
}
