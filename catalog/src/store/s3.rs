//! S3, and stores that speak its protocol, such as Alibaba's OSS.

use std::sync::Arc;

use hydrofoil_conf::{Error, Properties, PropertyReader, Result, parse_bool};
use object_store::ObjectStore;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential};
use url::{Host, Url};

use super::remote::Service;
use super::transport::Transport;
use crate::cloud::aws::{Identity, S3_KEYS, read_region};
use crate::cloud::{header_safe, is_label, parse_endpoint, read_endpoint, through_store};

const S3_PREFIX: &str = "aws.s3";
const OSS_PREFIX: &str = "aliyun.oss";
const OSS_KEYS: [&str; 3] = ["aliyun.oss.access_key", "aliyun.oss.secret_key", "aliyun.oss.session_token"];

#[derive(Clone)]
pub struct S3 {
    /// Of its properties.
    prefix: &'static str,
    /// Without one, requests are unsigned.
    identity: Option<Arc<Identity>>,
    region: Option<String>,
    endpoint: Option<Url>,
    asks_path_style: Option<bool>,
    transport: Transport,
}

impl S3 {
    pub fn from_properties(properties: &mut PropertyReader) -> Result<Self> {
        let use_tls = properties.flag("aws.s3.enable_ssl")?.unwrap_or(true);
        Ok(Self {
            prefix: S3_PREFIX,
            identity: Identity::from_properties(properties, &S3_KEYS)?.map(Arc::new),
            region: read_region(properties, S3_KEYS.region)?,
            endpoint: read_endpoint(properties, "aws.s3.endpoint", use_tls)?,
            asks_path_style: properties.flag("aws.s3.enable_path_style_access")?,
            transport: Transport::from_properties(properties, S3_KEYS.timeout)?,
        })
    }

    pub fn oss_from_properties(properties: &mut PropertyReader) -> Result<Self> {
        Ok(Self {
            prefix: OSS_PREFIX,
            identity: Identity::from_keys(properties, OSS_KEYS)?.map(Arc::new),
            region: read_region(properties, "aliyun.oss.region")?,
            endpoint: read_endpoint(properties, "aliyun.oss.endpoint", true)?,
            asks_path_style: None,
            transport: Transport::from_properties(properties, "aliyun.oss.timeout")?,
        })
    }

    fn builder(&self, bucket: &str) -> AmazonS3Builder {
        let mut builder = match &self.identity {
            None => AmazonS3Builder::new().with_skip_signature(true),
            // The environment may give the region and the endpoint too.
            Some(identity) if identity.reads_environment() => {
                AmazonS3Builder::from_env().with_credentials(identity.clone())
            }
            Some(identity) => AmazonS3Builder::new().with_credentials(identity.clone()),
        };
        if let Some(region) = &self.region {
            builder = builder.with_region(region);
        }
        // A bucket cannot be a subdomain of an address.
        let has_no_subdomains = matches!(
            self.endpoint.as_ref().and_then(Url::host),
            Some(Host::Ipv4(_) | Host::Ipv6(_) | Host::Domain("localhost"))
        );
        let is_path_style = self.asks_path_style == Some(true) || has_no_subdomains;
        if let Some(endpoint) = &self.endpoint {
            let url = endpoint.as_str().trim_end_matches('/');
            let url = if is_path_style { url.to_owned() } else { url.replacen("://", &format!("://{bucket}."), 1) };
            builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, url);
        }
        builder
            .with_bucket_name(bucket)
            .with_virtual_hosted_style_request(!is_path_style)
            .with_client_options(self.transport.options(&self.endpoint))
            .with_retry(self.transport.retries())
            .with_http_connector(self.transport.clone())
    }
}

impl Service for S3 {
    fn connect(&self, store: &Arc<str>) -> object_store::Result<Arc<dyn ObjectStore>> {
        if self.prefix == OSS_PREFIX && self.endpoint.is_none() {
            return Err(through_store(Error::invalid(
                "OSS needs an endpoint; add \"aliyun.oss.endpoint\" = \"oss-cn-hangzhou.aliyuncs.com\", for your region",
            )));
        }
        Ok(Arc::new(self.builder(store.split_once("://").unwrap_or_default().1).build()?))
    }

    fn rights(&self) -> Vec<&str> {
        let place = vec![self.endpoint.as_ref().map_or("", Url::as_str), self.region.as_deref().unwrap_or("")];
        [place, self.identity.as_ref().map_or(vec!["unsigned"], |identity| identity.rights())].concat()
    }

    fn secrets(&self) -> Vec<&str> {
        self.identity.iter().flat_map(|identity| identity.secrets()).collect()
    }

    fn endpoint(&self) -> Option<&Url> {
        self.endpoint.as_ref()
    }

    fn advice(&self, code: Option<&str>, is_denied: bool) -> String {
        let prefix = self.prefix;
        match (code, &self.identity) {
            (Some("NoSuchBucket"), _) => format!("check the bucket's name and {prefix}.endpoint"),
            (Some("ExpiredToken" | "InvalidToken"), _) => format!("check {prefix}.session_token"),
            (Some("PermanentRedirect" | "AuthorizationHeaderMalformed"), _) => format!("check {prefix}.region"),
            (_, None) if is_denied => {
                format!("the request was unsigned, so set {prefix}.access_key and {prefix}.secret_key")
            }
            (_, Some(identity)) if is_denied => {
                format!("check the credentials of {}, and what they may read", identity.origin)
            }
            _ => format!("check {prefix}.endpoint and its scheme, {prefix}.region and {prefix}.timeout"),
        }
    }

    /// The catalog's own properties outrank a vended address, which may be one that only its server can reach.
    fn with_vended(&self, _store: &str, config: &Properties) -> Result<Option<Arc<dyn Service>>> {
        let names = match self.prefix {
            OSS_PREFIX => ["client.access-key-id", "client.access-key-secret", "client.security-token", "oss.endpoint"],
            _ => ["s3.access-key-id", "s3.secret-access-key", "s3.session-token", "s3.endpoint"],
        };
        let [Some(key_id), Some(secret_key), token, endpoint] = names.map(|name| config.get(name).cloned()) else {
            return Ok(None);
        };
        let token = token.map(|token| header_safe(token, "the vended session token")).transpose()?;
        let keys = AwsCredential { key_id: header_safe(key_id, "the vended access key")?, secret_key, token };
        let refuse = || Error::external(format!("the vended endpoint is no address; set {}.endpoint", self.prefix));
        let endpoint = endpoint.map(|text| parse_endpoint(&text, true).ok_or_else(refuse));
        let region = ["client.region", "s3.region"].iter().find_map(|name| config.get(*name));
        Ok(Some(Arc::new(Self {
            identity: Some(Arc::new(Identity::of("the catalog", keys))),
            region: self.region.clone().or(region.filter(|region| is_label(region)).cloned()),
            endpoint: self.endpoint.clone().map(Ok).or(endpoint).transpose()?,
            asks_path_style: self.asks_path_style.or_else(|| parse_bool(config.get("s3.path-style-access")?)),
            ..self.clone()
        })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Location;
    use crate::store::remote::Remote;
    use crate::tests::properties;

    const ACCESS_KEY: &str = "aws.s3.access_key";
    const SECRET_KEY: &str = "aws.s3.secret_key";

    fn s3(pairs: &[(&str, &str)]) -> Result<S3> {
        S3::from_properties(&mut PropertyReader::new(&properties(pairs)))
    }

    fn remote(pairs: &[(&str, &str)]) -> Remote {
        Remote::new(Arc::new(s3(pairs).unwrap()))
    }

    #[test]
    fn requests_are_unsigned_unless_a_property_gives_credentials() {
        let skips = |pairs| s3(pairs).unwrap().builder("lake").get_config_value(&AmazonS3ConfigKey::SkipSignature);
        assert_eq!(skips(&[]).unwrap(), "true");
        assert_eq!(skips(&[("aws.s3.use_instance_profile", "false")]).unwrap(), "true");
        assert_eq!(skips(&[(ACCESS_KEY, "a"), (SECRET_KEY, "b")]).unwrap(), "false");
        let refusal = |pairs| s3(pairs).err().unwrap().message;
        assert!(refusal(&[(ACCESS_KEY, "a")]).contains(SECRET_KEY));
        assert!(refusal(&[(ACCESS_KEY, "a\n"), (SECRET_KEY, "b")]).contains(ACCESS_KEY));
        assert!(refusal(&[("aws.s3.iam_role_arn", "arn:aws:iam::1:role/r")]).contains("needs credentials"));
    }

    #[test]
    fn the_bucket_is_a_subdomain_only_where_it_can_be() {
        let url = |pairs| s3(pairs).unwrap().builder("lake").get_config_value(&AmazonS3ConfigKey::S3Endpoint).unwrap();
        assert_eq!(url(&[("aws.s3.endpoint", "s3.example")]), "https://lake.s3.example");
        assert_eq!(
            url(&[("aws.s3.endpoint", "s3.example"), ("aws.s3.enable_path_style_access", "true")]),
            "https://s3.example"
        );
        assert_eq!(
            url(&[("aws.s3.endpoint", "127.0.0.1:9000"), ("aws.s3.enable_ssl", "false")]),
            "http://127.0.0.1:9000"
        );
    }

    #[test]
    fn a_vended_endpoint_comes_with_keys_and_yields_to_a_property() {
        let config = [("s3.endpoint", "vended.example"), ("s3.access-key-id", "a"), ("s3.secret-access-key", "b")];
        let endpoint = |own, config| {
            let vended = s3(own).unwrap().with_vended("s3://lake", &properties(config)).unwrap()?;
            Some(vended.endpoint()?.to_string())
        };
        assert_eq!(endpoint(&[], &config).unwrap(), "https://vended.example/");
        assert_eq!(endpoint(&[("aws.s3.endpoint", "own.example")], &config).unwrap(), "https://own.example/");
        assert_eq!(endpoint(&[], &config[..1]), None);
    }

    #[test]
    fn other_credentials_have_another_cache_scope() {
        let scope =
            |secret, role| remote(&[(ACCESS_KEY, "a"), (SECRET_KEY, secret), ("aws.s3.iam_role_arn", role)]).scope();
        assert_eq!(scope("right", ""), scope("right", ""));
        assert_ne!(scope("right", ""), scope("wrong", ""));
        assert_ne!(scope("right", "arn:reader"), scope("right", "arn:guest"));
    }

    #[test]
    fn secrets_that_a_server_echoes_stay_out_of_errors() {
        let s3 = remote(&[(ACCESS_KEY, "AKIAECHO"), (SECRET_KEY, "hunter2")]);
        for body in ["<Code>InvalidAccessKeyId</Code><AWSAccessKeyId>AKIAECHO</AWSAccessKeyId>", "who is AKIAECHO?"] {
            let error = object_store::Error::Generic { store: "S3", source: body.into() };
            let text = format!("{} {s3:?}", s3.failure(&Location::parse("s3://lake/t").unwrap(), &error));
            assert!(text.contains("s3://lake/t") && !text.contains("AKIAECHO") && !text.contains("hunter2"), "{text}");
        }
    }
}
