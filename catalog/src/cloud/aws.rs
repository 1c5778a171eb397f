//! Who we are to AWS: keys, the machine's own identity if a property asks for it, and a role assumed with either.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use hydrofoil_conf::{Error, PropertyReader, Result};
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AwsAuthorizer, AwsCredential, AwsCredentialProvider};
use object_store::client::HttpRequest;
use url::Url;

use super::http::{Call, Http, RETRY_WINDOW, root_cause, store_retries};
use super::{Lease, header_safe, only_source, quoted, read_endpoint, read_label, read_secret, read_token, xml_text};

pub const DEFAULT_REGION: &str = "us-east-1";

/// The properties that give one service its identity.
pub struct IdentityKeys {
    /// The access key, the secret key and the session token.
    pub keys: [&'static str; 3],
    pub region: &'static str,
    pub timeout: &'static str,
    instance_profile: &'static str,
    environment: &'static str,
    role: &'static str,
    external_id: &'static str,
    sts_region: &'static str,
    sts_endpoint: &'static str,
}

macro_rules! identity_keys {
    ($prefix:literal) => {
        IdentityKeys {
            keys: [concat!($prefix, "access_key"), concat!($prefix, "secret_key"), concat!($prefix, "session_token")],
            region: concat!($prefix, "region"),
            timeout: concat!($prefix, "timeout"),
            instance_profile: concat!($prefix, "use_instance_profile"),
            environment: concat!($prefix, "use_aws_sdk_default_behavior"),
            role: concat!($prefix, "iam_role_arn"),
            external_id: concat!($prefix, "external_id"),
            sts_region: concat!($prefix, "sts.region"),
            sts_endpoint: concat!($prefix, "sts.endpoint"),
        }
    };
}

pub static S3_KEYS: IdentityKeys = identity_keys!("aws.s3.");
pub static GLUE_KEYS: IdentityKeys = identity_keys!("aws.glue.");

pub struct Identity {
    /// The property that gives the credentials.
    pub origin: &'static str,
    source: Source,
    role: Option<Role>,
}

enum Source {
    Keys(Arc<AwsCredential>),
    Ambient { reads_environment: bool, region: Option<String>, provider: OnceLock<Result<AwsCredentialProvider>> },
}

struct Role {
    names: &'static IdentityKeys,
    arn: String,
    external_id: Option<String>,
    region: String,
    endpoint: Url,
    http: Http,
    session: Lease<AwsCredential>,
}

impl Identity {
    /// `None` if no property gives credentials.
    pub fn from_properties(properties: &mut PropertyReader, names: &'static IdentityKeys) -> Result<Option<Self>> {
        let keys = Self::from_keys(properties, names.keys)?.map(|keys| (keys.origin, keys));
        let region = read_region(properties, names.region)?;
        let mut ambient = |origin, reads_environment| -> Result<_> {
            let source = Source::Ambient { reads_environment, region: region.clone(), provider: OnceLock::new() };
            Ok((properties.flag(origin)? == Some(true)).then_some((origin, Self { origin, source, role: None })))
        };
        let identity = only_source([keys, ambient(names.instance_profile, false)?, ambient(names.environment, true)?])?;
        match (identity, Role::from_properties(properties, names)?) {
            (None, Some(_)) => Err(Error::invalid(format!(
                "\"{}\" needs credentials to assume it with; add \"{}\" and \"{}\", or \"{}\"",
                names.role, names.keys[0], names.keys[1], names.instance_profile
            ))),
            (identity, role) => Ok(identity.map(|identity| Self { role, ..identity })),
        }
    }

    pub fn from_keys(properties: &mut PropertyReader, names: [&'static str; 3]) -> Result<Option<Self>> {
        let [access, secret, token] = names;
        match (read_token(properties, access)?, read_secret(properties, secret), read_token(properties, token)?) {
            (None, None, None) => Ok(None),
            (Some(key_id), Some(secret_key), token) => {
                Ok(Some(Self::of(access, AwsCredential { key_id, secret_key, token })))
            }
            _ => Err(Error::invalid(format!("the keys are incomplete; set both \"{access}\" and \"{secret}\""))),
        }
    }

    pub fn of(origin: &'static str, keys: AwsCredential) -> Self {
        Self { origin, source: Source::Keys(Arc::new(keys)), role: None }
    }

    pub fn reads_environment(&self) -> bool {
        matches!(self.source, Source::Ambient { reads_environment: true, .. })
    }

    /// All that decides what it may read. A role's sessions come and go, so they are not part of it.
    pub fn rights(&self) -> Vec<&str> {
        let role = self.role.iter().flat_map(|role| [role.arn.as_str(), role.endpoint.as_str()]);
        [self.origin].into_iter().chain(self.secrets()).chain(role).collect()
    }

    pub fn secrets(&self) -> Vec<&str> {
        let mut secrets = if let Source::Keys(keys) = &self.source { secrets_of(keys) } else { Vec::new() };
        secrets.extend(self.role.as_ref().and_then(|role| role.external_id.as_deref()));
        secrets
    }

    /// Signs `call`, and returns the keys that it used.
    pub async fn sign(&self, call: &mut Call, service: &str, region: &str) -> Result<Arc<AwsCredential>> {
        let keys = self.keys().await?;
        sign(call, &keys, service, region)?;
        Ok(keys)
    }

    async fn keys(&self) -> Result<Arc<AwsCredential>> {
        let Some(role) = &self.role else { return self.own_keys().await };
        role.session.get(None, async { role.assume(&*self.own_keys().await?).await }).await
    }

    async fn own_keys(&self) -> Result<Arc<AwsCredential>> {
        let (reads_environment, region, provider) = match &self.source {
            Source::Keys(keys) => return Ok(keys.clone()),
            Source::Ambient { reads_environment, region, provider } => (*reads_environment, region, provider),
        };
        let fail = |error: object_store::Error| {
            let (origin, cause) = (self.origin, quoted(&root_cause(&error), &[]));
            Error::external(format!(
                "\"{origin}\" found no credentials: {cause}; give this machine a role, or use keys"
            ))
        };
        // The library lends its providers only through a store.
        let provider = provider.get_or_init(|| {
            let builder = if reads_environment { AmazonS3Builder::from_env() } else { AmazonS3Builder::new() };
            let builder = region.iter().fold(builder, |builder, region| builder.with_region(region));
            Ok(builder
                .with_retry(store_retries(RETRY_WINDOW))
                .with_bucket_name("unused")
                .build()
                .map_err(fail)?
                .credentials()
                .clone())
        });
        provider.clone()?.get_credential().await.map_err(fail)
    }
}

#[async_trait]
impl CredentialProvider for Identity {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        self.keys().await.map_err(super::through_store)
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Identity({})", self.origin)
    }
}

impl Role {
    fn from_properties(properties: &mut PropertyReader, names: &'static IdentityKeys) -> Result<Option<Self>> {
        let arn = properties.parsed(names.role, "an ARN such as arn:aws:iam::123456789012:role/reader", |text| {
            (text.is_empty() || text.starts_with("arn:")).then(|| text.to_owned())
        })?;
        let Some(arn) = arn.filter(|arn| !arn.is_empty()) else { return Ok(None) };
        let region = read_region(properties, names.sts_region)?.or(read_region(properties, names.region)?);
        let region = region.unwrap_or_else(|| DEFAULT_REGION.to_owned());
        let endpoint = read_endpoint(properties, names.sts_endpoint, true)?;
        Ok(Some(Self {
            names,
            arn,
            external_id: read_secret(properties, names.external_id),
            endpoint: endpoint.map_or_else(|| public_endpoint("sts", &region), Ok)?,
            region,
            http: Http::from_properties(properties, names.timeout)?,
            session: Lease::default(),
        }))
    }

    async fn assume(&self, keys: &AwsCredential) -> Result<(AwsCredential, Option<Duration>)> {
        let fields = [
            ("Action", Some("AssumeRole")),
            ("Version", Some("2011-06-15")),
            ("RoleArn", Some(self.arn.as_str())),
            ("RoleSessionName", Some("hydrofoil")),
            ("ExternalId", self.external_id.as_deref()),
        ];
        let mut call = Call::form(self.endpoint.clone(), &fields);
        sign(&mut call, keys, "sts", &self.region)?;
        let reply = self.http.send(&call, "STS", self.names.sts_endpoint).await?;
        let xml = reply.text();
        let session = || {
            let field = |tag| header_safe(xml_text(&xml, tag)?.to_owned(), tag).ok();
            let (key_id, secret_key) = (field("AccessKeyId")?, field("SecretAccessKey")?);
            let expiry = DateTime::parse_from_rfc3339(&field("Expiration")?).ok()?.to_utc();
            let lifetime = (expiry - Utc::now()).to_std().unwrap_or_default();
            Some((AwsCredential { key_id, secret_key, token: Some(field("SessionToken")?) }, Some(lifetime)))
        };
        session().filter(|_| reply.status.is_success()).ok_or_else(|| {
            let cause = xml_text(&xml, "Code").map_or_else(|| reply.status.to_string(), |code| quoted(code, &[]));
            Error::external(format!(
                "STS at {} did not grant the role {}: {cause}; check \"{}\", \"{}\" and whom the role trusts",
                self.endpoint.authority(),
                self.arn,
                self.names.role,
                self.names.external_id
            ))
        })
    }
}

pub fn read_region(properties: &mut PropertyReader, key: &'static str) -> Result<Option<String>> {
    read_label(properties, key, "a region such as us-east-1")
}

pub fn public_endpoint(service: &str, region: &str) -> Result<Url> {
    let country = if region.starts_with("cn-") { ".cn" } else { "" };
    Url::parse(&format!("https://{service}.{region}.amazonaws.com{country}"))
        .map_err(|_| Error::invalid(format!("\"{region}\" is not a region; use one such as us-east-1")))
}

pub fn secrets_of(keys: &AwsCredential) -> Vec<&str> {
    [&keys.key_id, &keys.secret_key].into_iter().chain(&keys.token).map(String::as_str).collect()
}

fn sign(call: &mut Call, keys: &AwsCredential, service: &str, region: &str) -> Result<()> {
    let mut request = HttpRequest::new(call.body.clone().into());
    *request.method_mut() = call.method.clone();
    *request.uri_mut() = (call.url.as_str().parse()).map_err(|error| {
        Error::invalid(format!("cannot sign a request to {service}: {error}; check the names in it"))
    })?;
    *request.headers_mut() = std::mem::take(&mut call.headers);
    AwsAuthorizer::new(keys, service, region).authorize(&mut request, None);
    call.headers = request.into_parts().0.headers;
    Ok(())
}
