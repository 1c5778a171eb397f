//! Calls to web services, with time-outs and retries. Every call must be safe to repeat.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hydrofoil_conf::{Error, PropertyReader, Result};
use object_store::RetryConfig;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{Client, ClientBuilder, Method, StatusCode};
use url::Url;

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
pub const RETRY_WINDOW: Duration = Duration::from_secs(10);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const RETRIES_WHEN_BUSY: u32 = 6;
const RETRIES_WHEN_UNREACHABLE: u32 = 2;
const STORE_RETRIES: usize = 4;
const LARGEST_REPLY_BYTES: usize = 256 << 20;

pub struct Http {
    /// Built at first use, as it reads the system's certificates.
    client: OnceLock<Result<Client, String>>,
    timeout: Duration,
    timeout_key: &'static str,
}

pub struct Call {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Http {
    pub fn from_properties(properties: &mut PropertyReader, timeout_key: &'static str) -> Result<Self> {
        let timeout = crate::read_timeout(properties, timeout_key)?.unwrap_or(DEFAULT_TIMEOUT);
        Ok(Self { client: OnceLock::new(), timeout, timeout_key })
    }

    /// The last reply, whatever its status. `service` is for the error, and `address_key` names its address.
    pub async fn send(&self, call: &Call, service: &str, address_key: &str) -> Result<Reply> {
        let (started, mut retries) = (Instant::now(), 0);
        loop {
            let outcome = self.send_once(call).await;
            let (most_retries, asked_pause) = match &outcome {
                Ok(reply) if reply.is_transient() => (RETRIES_WHEN_BUSY, reply.asked_pause()),
                Ok(_) => (0, None),
                Err(_) => (RETRIES_WHEN_UNREACHABLE, None),
            };
            let pause = (FIRST_PAUSE * (1 << retries)).mul_f64(rand::random_range(0.5..1.0));
            let pause = pause.max(asked_pause.unwrap_or_default());
            if retries >= most_retries || started.elapsed() + pause > RETRY_WINDOW.min(self.timeout) {
                return outcome.map_err(|cause| {
                    let address = call.url.authority();
                    Error::external(format!("no answer from {service} at {address}: {cause}; check \"{address_key}\""))
                });
            }
            tokio::time::sleep(pause).await;
            retries += 1;
        }
    }

    async fn send_once(&self, call: &Call) -> Result<Reply, String> {
        let client =
            self.client.get_or_init(|| client_builder(self.timeout).build().map_err(|error| self.cause(error)));
        let request = client.clone()?.request(call.method.clone(), call.url.clone()).headers(call.headers.clone());
        let mut response = request.body(call.body.clone()).send().await.map_err(|error| self.cause(error))?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.cause(error))? {
            if body.len() + chunk.len() > LARGEST_REPLY_BYTES {
                return Err(format!("its reply is over {} MiB", LARGEST_REPLY_BYTES >> 20));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(Reply { status: response.status(), headers: response.headers().clone(), body: body.into() })
    }

    fn cause(&self, error: reqwest::Error) -> String {
        if error.is_timeout() && !error.is_connect() {
            return format!("timed out after {:?} (\"{}\")", self.timeout, self.timeout_key);
        }
        root_cause(&error.without_url())
    }
}

impl Call {
    pub fn get(url: Url) -> Self {
        Self { method: Method::GET, url, headers: HeaderMap::new(), body: Bytes::new() }
    }

    pub fn post(url: Url, content_type: &'static str, body: String) -> Self {
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))]);
        Self { method: Method::POST, url, headers, body: body.into() }
    }

    /// Leaves out the fields that have no value.
    pub fn form(url: Url, fields: &[(&str, Option<&str>)]) -> Self {
        let fields = fields.iter().filter_map(|(name, value)| Some((name, (*value)?)));
        let body = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        Self::post(url, "application/x-www-form-urlencoded", body)
    }
}

impl Reply {
    pub fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    /// AWS reports throttling as a bad request.
    pub fn is_transient(&self) -> bool {
        match self.status.as_u16() {
            400 => ["ThrottlingException", ">Throttling<", "OperationTimeoutException"]
                .iter()
                .any(|code| self.text().contains(code)),
            status => matches!(status, 408 | 429 | 500 | 502..=504),
        }
    }

    fn asked_pause(&self) -> Option<Duration> {
        let seconds: u32 = self.headers.get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
        Some(Duration::from_secs(seconds.into()))
    }
}

/// A redirect would take the credentials to an address that nobody chose.
pub fn client_builder(timeout: Duration) -> ClientBuilder {
    let builder = Client::builder().redirect(Policy::none()).user_agent("hydrofoil");
    builder.timeout(timeout).connect_timeout(CONNECT_TIMEOUT.min(timeout))
}

/// For the requests that the store library sends.
pub fn store_retries(timeout: Duration) -> RetryConfig {
    RetryConfig { max_retries: STORE_RETRIES, retry_timeout: RETRY_WINDOW.min(timeout), ..RetryConfig::default() }
}

pub fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| error.source())
}

pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    causes(error).last().map(ToString::to_string).unwrap_or_default()
}
