//! Azure Blob Storage and Data Lake Storage Gen2. Both are read through the Blob API.

use std::sync::Arc;

use hydrofoil_conf::{Error, Properties, PropertyReader, Result};
use object_store::ObjectStore;
use object_store::azure::{AzureAccessKey, AzureConfigKey, MicrosoftAzureBuilder};
use url::Url;

use super::remote::Service;
use super::transport::Transport;
use crate::cloud::{is_label, only_source, read_endpoint, read_label, read_secret, through_store};

/// A location names its host, and table metadata must not send requests or credentials to any other.
const CLOUDS: [&str; 3] = ["core.windows.net", "core.chinacloudapi.cn", "core.usgovcloudapi.net"];

pub struct AzureKeys {
    account: &'static str,
    container: &'static str,
    endpoint: &'static str,
    timeout: &'static str,
    shared_key: &'static str,
    sas_token: &'static str,
    managed_identity: &'static str,
    tenant_id: &'static str,
    client_id: &'static str,
    client_secret: &'static str,
    client_endpoint: &'static str,
}

macro_rules! azure_keys {
    ($prefix:literal) => {
        AzureKeys {
            account: concat!($prefix, "storage_account"),
            container: concat!($prefix, "container"),
            endpoint: concat!($prefix, "endpoint"),
            timeout: concat!($prefix, "timeout"),
            shared_key: concat!($prefix, "shared_key"),
            sas_token: concat!($prefix, "sas_token"),
            managed_identity: concat!($prefix, "oauth2_use_managed_identity"),
            tenant_id: concat!($prefix, "oauth2_tenant_id"),
            client_id: concat!($prefix, "oauth2_client_id"),
            client_secret: concat!($prefix, "oauth2_client_secret"),
            client_endpoint: concat!($prefix, "oauth2_client_endpoint"),
        }
    };
}

pub static BLOB_KEYS: AzureKeys = azure_keys!("azure.blob.");
pub static ADLS_KEYS: AzureKeys = azure_keys!("azure.adls2.");

#[derive(Clone)]
pub struct Azure {
    names: &'static AzureKeys,
    credentials: Credentials,
    /// The only account and container that may be read, if given.
    account: Option<String>,
    container: Option<String>,
    endpoint: Option<Url>,
    transport: Transport,
}

#[derive(Clone)]
enum Credentials {
    Unsigned,
    SharedKey(String),
    Sas(String),
    Principal { authority: Option<Url>, tenant_id: String, client_id: String, secret: String },
    ManagedIdentity { client_id: Option<String> },
}

/// The parts of `container@account.dfs.core.windows.net`.
pub struct Address<'a> {
    container: &'a str,
    account: &'a str,
    cloud: &'a str,
}

impl<'a> Address<'a> {
    pub fn parse(authority: &'a str) -> Option<Self> {
        let (container, host) = authority.split_once('@')?;
        let (account, rest) = host.split_once('.')?;
        let cloud = rest.strip_prefix("dfs.").or(rest.strip_prefix("blob."))?;
        let is_valid = is_label(container) && is_label(account) && CLOUDS.contains(&cloud);
        is_valid.then_some(Self { container, account, cloud })
    }

    fn of(store: &'a str) -> Result<Self> {
        let address = store.split_once("://").and_then(|(_, authority)| Self::parse(authority));
        address.ok_or_else(|| Error::internal(format!("{store} is not in Azure")))
    }
}

impl Azure {
    pub fn from_properties(properties: &mut PropertyReader, names: &'static AzureKeys) -> Result<Self> {
        let credentials = Credentials::from_properties(properties, names)?;
        let account = read_label(properties, names.account, "the account's name")?;
        let endpoint = read_endpoint(properties, names.endpoint, true)?;
        let of_one_account = match credentials {
            Credentials::SharedKey(_) => Some(names.shared_key),
            Credentials::Sas(_) => Some(names.sas_token),
            _ => endpoint.as_ref().map(|_| names.endpoint),
        };
        if let (Some(key), None) = (of_one_account, &account) {
            return Err(Error::invalid(format!("\"{key}\" belongs to one account; name it in \"{}\"", names.account)));
        }
        let container = read_label(properties, names.container, "the container's name")?;
        let transport = Transport::from_properties(properties, names.timeout)?;
        Ok(Self { names, credentials, account, container, endpoint, transport })
    }

    fn builder(&self, store: &str) -> Result<MicrosoftAzureBuilder> {
        let Address { container, account, cloud } = Address::of(store)?;
        let limits = [(self.names.account, &self.account, account), (self.names.container, &self.container, container)];
        for (key, given, named) in limits {
            if let Some(given) = given.as_ref().filter(|given| *given != named) {
                return Err(Error::invalid(format!("\"{key}\" is \"{given}\"; read {named} through another catalog")));
            }
        }
        let endpoint = match &self.endpoint {
            Some(url) => url.as_str().trim_end_matches('/').replacen(".dfs.", ".blob.", 1),
            None => format!("https://{account}.blob.{cloud}"),
        };
        let builder = MicrosoftAzureBuilder::new()
            .with_account(account)
            .with_container_name(container)
            .with_endpoint(endpoint)
            .with_client_options(self.transport.options(&self.endpoint))
            .with_retry(self.transport.retries())
            .with_http_connector(self.transport.clone());
        Ok(match &self.credentials {
            Credentials::Unsigned => builder.with_skip_signature(true),
            Credentials::SharedKey(key) => builder.with_access_key(key),
            Credentials::Sas(token) => builder.with_config(AzureConfigKey::SasKey, token),
            Credentials::Principal { authority, tenant_id, client_id, secret } => authority
                .iter()
                .fold(builder, |builder, url| builder.with_authority_host(url.origin().ascii_serialization()))
                .with_client_secret_authorization(client_id, secret, tenant_id),
            Credentials::ManagedIdentity { client_id } => {
                client_id.iter().fold(builder, |builder, id| builder.with_client_id(id))
            }
        })
    }
}

impl Service for Azure {
    fn connect(&self, store: &Arc<str>) -> object_store::Result<Arc<dyn ObjectStore>> {
        Ok(Arc::new(self.builder(store).map_err(through_store)?.build()?))
    }

    fn rights(&self) -> Vec<&str> {
        let holder = match &self.credentials {
            Credentials::Principal { authority, tenant_id, client_id, .. } => {
                vec![authority.as_ref().map_or("", Url::as_str), tenant_id, client_id]
            }
            Credentials::ManagedIdentity { client_id } => {
                vec![self.names.managed_identity, client_id.as_deref().unwrap_or("")]
            }
            _ => Vec::new(),
        };
        [vec![self.endpoint.as_ref().map_or("", Url::as_str)], holder, self.secrets()].concat()
    }

    fn secrets(&self) -> Vec<&str> {
        match &self.credentials {
            Credentials::SharedKey(secret) | Credentials::Principal { secret, .. } => vec![secret],
            Credentials::Sas(token) => [token.as_str()]
                .into_iter()
                .chain(token.split('&').find_map(|pair| pair.strip_prefix("sig=")))
                .collect(),
            Credentials::Unsigned | Credentials::ManagedIdentity { .. } => Vec::new(),
        }
    }

    fn endpoint(&self) -> Option<&Url> {
        self.endpoint.as_ref()
    }

    fn advice(&self, code: Option<&str>, is_denied: bool) -> String {
        let AzureKeys { account, endpoint, timeout, shared_key, sas_token, client_secret, managed_identity, .. } =
            self.names;
        let key = match &self.credentials {
            _ if code == Some("ContainerNotFound") => return "check the container's name".to_owned(),
            _ if !is_denied && code.is_none() => return format!("check {account}, {endpoint} and {timeout}"),
            Credentials::Unsigned => return format!("the request was unsigned, so set {account} and {shared_key}"),
            Credentials::SharedKey(_) => shared_key,
            Credentials::Sas(_) => sas_token,
            Credentials::Principal { .. } => client_secret,
            Credentials::ManagedIdentity { .. } => managed_identity,
        };
        format!("check {key}, and what it may read")
    }

    /// Servers key a token by the account's host, or by its name alone.
    fn with_vended(&self, store: &str, config: &Properties) -> Result<Option<Arc<dyn Service>>> {
        let Address { account, cloud, .. } = Address::of(store)?;
        let keys = [format!("{account}.dfs.{cloud}"), format!("{account}.blob.{cloud}"), account.to_owned()];
        let token = keys.iter().find_map(|key| config.get(&format!("adls.sas-token.{key}")));
        Ok(token.map(|token| Arc::new(Self { credentials: Credentials::Sas(token.clone()), ..self.clone() }) as _))
    }
}

impl Credentials {
    fn from_properties(properties: &mut PropertyReader, names: &'static AzureKeys) -> Result<Self> {
        let shared_key = read_secret(properties, names.shared_key);
        if shared_key.as_ref().is_some_and(|key| AzureAccessKey::try_new(key).is_err()) {
            return Err(Error::invalid(format!("property \"{}\" is not Base64; copy it again", names.shared_key)));
        }
        let client_id = read_label(properties, names.client_id, "the application's id")?;
        // Such as https://login.microsoftonline.com/TENANT/oauth2/token.
        let authority = read_endpoint(properties, names.client_endpoint, true)?;
        let in_endpoint = authority.as_ref().and_then(|url| url.path_segments()?.next()).filter(|id| !id.is_empty());
        let tenant_id = read_label(properties, names.tenant_id, "the tenant's id")?.or(in_endpoint.map(str::to_owned));
        let is_managed = properties.flag(names.managed_identity)? == Some(true);
        let principal = match (read_secret(properties, names.client_secret), client_id.clone(), tenant_id) {
            (Some(secret), Some(client_id), Some(tenant_id)) => {
                Some(Self::Principal { authority, tenant_id, client_id, secret })
            }
            (None, None, None) => None,
            (None, ..) if is_managed => None,
            _ => {
                return Err(Error::invalid(format!(
                    "the service principal is incomplete; set \"{}\", \"{}\" and \"{}\"",
                    names.client_id, names.client_secret, names.client_endpoint
                )));
            }
        };
        let given = only_source([
            shared_key.map(|key| (names.shared_key, Self::SharedKey(key))),
            read_secret(properties, names.sas_token).map(|token| (names.sas_token, Self::Sas(token))),
            principal.map(|principal| (names.client_secret, principal)),
            is_managed.then_some((names.managed_identity, Self::ManagedIdentity { client_id })),
        ])?;
        Ok(given.unwrap_or(Self::Unsigned))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setting(pairs: &[(&str, &str)], key: AzureConfigKey) -> Result<String> {
        let azure = Azure::from_properties(&mut PropertyReader::new(&crate::tests::properties(pairs)), &ADLS_KEYS)?;
        Ok(azure.builder("abfss://lake@shop.dfs.core.windows.net")?.get_config_value(&key).unwrap())
    }

    #[test]
    fn the_machines_identity_is_used_only_if_a_property_asks() {
        assert_eq!(setting(&[], AzureConfigKey::SkipSignature).unwrap(), "true");
        assert_eq!(setting(&[(ADLS_KEYS.managed_identity, "true")], AzureConfigKey::SkipSignature).unwrap(), "false");
        assert!(setting(&[(ADLS_KEYS.client_id, "id")], AzureConfigKey::SkipSignature).is_err());
    }

    #[test]
    fn a_token_goes_to_its_own_account_only() {
        let endpoint = |account| {
            setting(&[(ADLS_KEYS.account, account), (ADLS_KEYS.sas_token, "sig=1")], AzureConfigKey::Endpoint)
        };
        assert_eq!(endpoint("shop").unwrap(), "https://shop.blob.core.windows.net");
        assert!(endpoint("bank").unwrap_err().message.contains(ADLS_KEYS.account));
    }
}
