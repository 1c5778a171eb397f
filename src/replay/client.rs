//! A client of Trino's protocol, the same for both servers.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::log::Logged;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Settings {
    pub is_presto: bool,
    pub time_zone: String,
    pub timeout: Duration,
    pub max_rows: usize,
}

#[derive(Clone)]
pub struct Server {
    http: reqwest::Client,
    address: Url,
    user: String,
    password: Option<String>,
    settings: Settings,
}

pub struct Attempt {
    pub answer: Result<Answer>,
    pub elapsed: Duration,
}

#[derive(Default)]
pub struct Answer {
    pub columns: Vec<Column>,
    pub row_count: usize,
    /// Empty if there were too many.
    pub rows: Vec<Vec<Value>>,
}

#[derive(Deserialize)]
pub struct Column {
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    next_uri: Option<Url>,
    columns: Option<Vec<Column>>,
    data: Option<Vec<Vec<Value>>>,
    error: Option<PageError>,
}

#[derive(Deserialize)]
struct PageError {
    message: Option<String>,
}

impl Server {
    /// Runs a first query, so that a wrong address or password is not reported once for each in the log.
    pub async fn connect(address: Url, user: String, password_variable: &str, settings: &Settings) -> Result<Self> {
        ensure!(address.password().is_none(), "a URL holds a password; put it in {password_variable}");
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("hydrofoil/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .build()?;
        let server =
            Self { http, address, user, password: std::env::var(password_variable).ok(), settings: settings.clone() };
        let probe = Logged { line: 0, text: "SELECT 1".to_owned(), catalog: None, schema: None, is_ordered: false };
        match server.run(&probe).await.answer {
            Ok(_) => Ok(server),
            Err(error) => {
                bail!("cannot query {}: {error}; check the address, the user and {password_variable}", server.address)
            }
        }
    }

    pub async fn run(&self, query: &Logged) -> Attempt {
        let (start, mut next) = (Instant::now(), None);
        let answer = tokio::time::timeout(self.settings.timeout, self.fetch(query, &mut next)).await;
        let elapsed = start.elapsed();
        if let Some(unfinished) = next {
            // If this fails too, the server drops the query once nobody asks for it.
            _ = self.request(Method::DELETE, unfinished).timeout(CONNECT_TIMEOUT).send().await;
        }
        let timed_out = |_| Err(anyhow!("no answer within {} seconds", self.settings.timeout.as_secs()));
        Attempt { answer: answer.unwrap_or_else(timed_out), elapsed }
    }

    /// `next` is kept at the page that is being waited for.
    async fn fetch(&self, query: &Logged, next: &mut Option<Url>) -> Result<Answer> {
        let address = format!("{}/v1/statement", self.address.as_str().trim_end_matches('/')).parse()?;
        let mut request = self.request(Method::POST, address).body(query.text.clone());
        let session = [
            ("Catalog", query.catalog.as_deref()),
            ("Schema", query.schema.as_deref()),
            ("Time-Zone", Some(self.settings.time_zone.as_str())),
            ("Source", Some("hydrofoil-replay")),
            ("Client-Capabilities", Some("PARAMETRIC_DATETIME").filter(|_| !self.settings.is_presto)),
        ];
        for (name, value) in session.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            request = request.header(self.header(name), value);
        }
        let mut answer = Answer::default();
        loop {
            let page = read_page(request).await?;
            next.clone_from(&page.next_uri);
            if let Some(error) = page.error {
                bail!(error.message.unwrap_or_else(|| "the query failed".to_owned()));
            }
            answer.columns = page.columns.unwrap_or(answer.columns);
            answer.row_count += page.data.as_ref().map_or(0, Vec::len);
            match answer.row_count > self.settings.max_rows {
                true => answer.rows = Vec::new(),
                false => answer.rows.extend(page.data.into_iter().flatten()),
            }
            let Some(address) = page.next_uri else { return Ok(answer) };
            request = self.request(Method::GET, address);
        }
    }

    /// The password goes only to the address that the user gave.
    fn request(&self, method: Method, address: Url) -> RequestBuilder {
        let password = self.password.as_ref().filter(|_| address.origin() == self.address.origin());
        let request = self.http.request(method, address).header(self.header("User"), &self.user);
        match password {
            Some(password) => request.basic_auth(&self.user, Some(password)),
            None => request,
        }
    }

    fn header(&self, name: &str) -> String {
        format!("X-{}-{name}", if self.settings.is_presto { "Presto" } else { "Trino" })
    }
}

async fn read_page(request: RequestBuilder) -> Result<Page> {
    let broken = |error: reqwest::Error| anyhow!("{}", anyhow!(error).root_cause());
    loop {
        let copy =
            request.try_clone().context("a name in the log or a flag has characters that no header can carry")?;
        let response = copy.send().await.map_err(broken)?;
        match response.status() {
            StatusCode::OK => return response.json().await.map_err(broken),
            // The protocol's ways to say "ask again".
            status if matches!(status.as_u16(), 429 | 502..=504) => tokio::time::sleep(RETRY_DELAY).await,
            status => {
                bail!("HTTP {status}: {}", response.text().await.unwrap_or_default().lines().next().unwrap_or(""))
            }
        }
    }
}
