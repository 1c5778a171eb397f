//! `hydrofoil load`: files into a table, all or none, through Stream Load's transaction interface.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::BytesMut;
use clap::Args;
use futures::{StreamExt, stream};
use hydrofoil_conf::{Config, Error, Properties};
use hydrofoil_session::{LoadBody, LoadReply, LoadVerb, Session};
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue, LOCATION};
use reqwest::{Method, StatusCode};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::destination::{Destination, DestinationOptions};
use crate::serve::with_instance;
use crate::shell::{PASSWORD_VARIABLE, printable};

const READ_BYTES: usize = 1 << 20;
const SHOWN_REJECTIONS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Its user can interrupt a load, so it may take a day. One whose client has died is aborted after a minute.
const TIMEOUTS: [(&str, &str); 2] = [("timeout", "86400"), ("idle_transaction_timeout", "60")];

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// DATABASE.TABLE, or TABLE with --database
    table: String,
    /// CSV, TSV or JSON, perhaps .gz, .bz2, .zst or .lz4; a dash is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    destination: DestinationOptions,
    /// The server's HTTP port [default with --host: 8030]
    #[arg(long, value_name = "PORT", conflicts_with = "InstanceOptions")]
    http_port: Option<u16>,
    /// The table's database
    #[arg(long, short = 'D', value_name = "NAME")]
    database: Option<String>,
    /// The first row is data, and the fields are in the table's order
    #[arg(long)]
    no_header: bool,
    /// One of Stream Load's options, such as 'column_separator: ;' or 'max_filter_ratio: 0.01'
    #[arg(long = "option", short = 'H', value_name = "NAME: VALUE")]
    options: Vec<String>,
}

enum Target {
    Embedded(Box<Session>),
    Remote { client: reqwest::Client, site: String, user: String, password: Option<String> },
}

pub async fn run(options: Options) -> Result<()> {
    let Options { table, files, destination, http_port, database, no_header, options } = options;
    let (database, table) = match (&database, table.split_once('.')) {
        (_, Some(parts)) => parts,
        (Some(database), None) => (database.as_str(), table.as_str()),
        (None, None) => bail!("table `{table}` has no database; write DATABASE.{table}"),
    };
    let label = format!("load-{}", uuid::Uuid::new_v4());
    let mut headers = properties([("db", database), ("table", table), ("label", &label)].into_iter().chain(TIMEOUTS));
    for option in &options {
        let (name, value) =
            option.split_once(':').with_context(|| format!("--option {option} has no value; write 'NAME: VALUE'"))?;
        headers.insert(name.trim().to_lowercase(), value.trim_matches(' ').replace('\t', "\\t"));
    }
    let files = files
        .into_iter()
        .map(|path| Ok((file_options(&path, no_header, &headers)?, path)))
        .collect::<Result<Vec<_>>>()?;

    let (host, user, password) = match destination.choose(http_port)? {
        Destination::Remote { host, user, password } => (host, user, password),
        Destination::Embedded(config) => {
            let embedded = async |instance: &std::sync::Arc<hydrofoil_session::Instance>| {
                // Among coordinators, it takes the lease if that is free, and otherwise fails with the leader's address.
                instance.other_leader().await?;
                Target::Embedded(Box::new(instance.local_session())).load(&headers, &files).await
            };
            return with_instance(&config, embedded).await;
        }
    };
    let host = hydrofoil_conf::bracketed_host(&host);
    let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let client = client.connect_timeout(CONNECT_TIMEOUT).build()?;
    let load_at = async |site| {
        Target::Remote { client: client.clone(), site, user: user.clone(), password: password.clone() }
            .load(&headers, &files)
            .await
    };
    let outcome = load_at(format!("http://{host}:{}", http_port.unwrap_or(Config::default().http_port))).await;
    match outcome.as_ref().err().and_then(anyhow::Error::downcast_ref) {
        Some(LeaderAt(site)) => load_at(site.clone()).await,
        None => outcome,
    }
}

/// A follower's answer to the start of a load.
#[derive(Debug)]
struct LeaderAt(String);

impl std::fmt::Display for LeaderAt {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the leader is now at {}; nothing was loaded, so run the command again", self.0)
    }
}

/// What the file's name implies, under what the user gave.
fn file_options(path: &Path, no_header: bool, given: &Properties) -> Result<Properties> {
    let name = path.to_string_lossy().to_lowercase();
    let codecs = [(".gz", "gzip"), (".bz2", "bzip2"), (".zst", "zstd"), (".lz4", "lz4_frame")];
    let compressed = codecs.into_iter().find_map(|(ending, codec)| Some((name.strip_suffix(ending)?, codec)));
    let (name, codec) = compressed.unwrap_or((&name, "none"));
    let csv = if no_header { "csv" } else { "csv_with_names" };
    let (format, separator) = match name.rsplit_once('.').map_or("", |(_, extension)| extension) {
        "json" | "jsonl" | "ndjson" => ("json", ","),
        "tsv" | "tab" => (csv, "\\t"),
        "parquet" | "orc" => {
            bail!("{} is not text; load it with INSERT INTO ... SELECT * FROM FILES(...)", path.display())
        }
        _ => (csv, ","),
    };
    let mut options =
        properties([("format", format), ("compression", codec), ("column_separator", separator), ("enclose", "\"")]);
    options.extend(given.clone());
    Ok(options)
}

fn properties<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Properties {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

impl Target {
    async fn load(&self, headers: &Properties, files: &[(Properties, PathBuf)]) -> Result<()> {
        let size = |path: &PathBuf| match path.as_os_str() == "-" {
            true => Ok(0),
            false => path.metadata().map(|file| file.len()).with_context(|| format!("cannot read {}", path.display())),
        };
        let (start, bytes) = (Instant::now(), files.iter().map(|(_, path)| size(path)).sum::<Result<u64>>()?);
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta} {msg}")?;
        let bar = ProgressBar::new(bytes).with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
        self.call(LoadVerb::Begin, headers, stream::empty().boxed(), &bar).await?;

        let added = async {
            for (options, path) in files {
                bar.set_message(path.display().to_string());
                let added = async { self.call(LoadVerb::Add, options, read(path, &bar).await?, &bar).await };
                added.await.with_context(|| format!("nothing was loaded, because of {}", path.display()))?;
            }
            Ok(())
        };
        let added = tokio::select! {
            added = added => added,
            _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted; nothing was loaded")),
        };
        if let Err(error) = added {
            // If this fails too, the transaction times out.
            self.call(LoadVerb::Rollback, headers, stream::empty().boxed(), &bar).await.ok();
            return Err(error);
        }
        bar.set_message("committing");
        let reply = self.call(LoadVerb::Commit, headers, stream::empty().boxed(), &bar).await.with_context(|| {
            let again = format!("run the same command with -H 'label: {}'", headers["label"]);
            format!("the commit was not confirmed; to load the files unless they are in already, {again}")
        })?;
        bar.finish_and_clear();
        let others =
            [(reply.number_filtered_rows, "rejected"), (reply.number_unselected_rows, "left out by \"where\"")];
        let others: String = others
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, fate)| format!("; {} {fate}", HumanCount(*count)))
            .collect();
        let (rows, seconds) = (HumanCount(reply.number_loaded_rows), start.elapsed().as_secs_f64());
        let noun = if reply.number_loaded_rows == 1 { "row" } else { "rows" };
        Ok(writeln!(
            io::stdout(),
            "Loaded {rows} {noun} into {}.{} in {seconds:.2} s{others}",
            headers["db"],
            headers["table"]
        )?)
    }

    /// Prints the first rejected rows.
    async fn call(&self, verb: LoadVerb, headers: &Properties, body: LoadBody, bar: &ProgressBar) -> Result<LoadReply> {
        let reply = match self {
            Self::Embedded(session) => session.load(verb, None, headers.clone(), body).await,
            Self::Remote { client, site, user, password } => {
                let (method, call) = match verb {
                    LoadVerb::Add => (Method::PUT, "load".to_owned()),
                    other => (Method::POST, format!("{other:?}").to_lowercase()),
                };
                let header = |(name, value): (&String, &String)| {
                    let header = HeaderName::try_from(name).ok().zip(HeaderValue::from_bytes(value.as_bytes()).ok());
                    header.with_context(|| format!("--option {name} has a control character; spell it as \\n or \\x01"))
                };
                let request = client
                    .request(method, format!("{site}/api/transaction/{call}"))
                    .basic_auth(user, password.as_ref());
                let request = request.headers(headers.iter().map(header).collect::<Result<HeaderMap>>()?);
                let unreachable = |cause: reqwest::Error| {
                    anyhow!("cannot load through {site}: {}; check --host and --http-port", anyhow!(cause).root_cause())
                };
                let response = request.body(reqwest::Body::wrap_stream(body)).send().await.map_err(unreachable)?;
                ensure!(
                    response.status() != StatusCode::UNAUTHORIZED,
                    "access denied for user '{user}'; give the password with --password or {PASSWORD_VARIABLE}"
                );
                if let Some(location) = response.headers().get(LOCATION) {
                    let leader = LeaderAt(url::Url::parse(location.to_str()?)?.origin().ascii_serialization());
                    ensure!(matches!(verb, LoadVerb::Begin), "the leader has changed to {}", leader.0);
                    bail!(leader);
                }
                response.error_for_status().map_err(unreachable)?.json().await.map_err(unreachable)?
            }
        };
        if let Some(address) = &reply.error_url {
            let listing = match self {
                Self::Embedded(_) => std::fs::read_to_string(address).ok(),
                Self::Remote { client, site, .. } if address.starts_with(&format!("{site}/")) => {
                    async { client.get(address).send().await?.text().await }.await.ok()
                }
                Self::Remote { .. } => None,
            };
            let lines = listing.iter().flat_map(|listing| listing.lines()).take(SHOWN_REJECTIONS);
            let lines: String = lines.map(|line| format!("{}\n", printable(line))).collect();
            bar.suspend(|| writeln!(io::stderr(), "{lines}The rejected rows are listed in {address}"))?;
        }
        if reply.is_success() { Ok(reply) } else { Err(anyhow!(reply.message)) }
    }
}

async fn read(path: &Path, bar: &ProgressBar) -> Result<LoadBody> {
    let file: Box<dyn AsyncRead + Send + Unpin> = match path.as_os_str() == "-" {
        true => Box::new(tokio::io::stdin()),
        false => Box::new(tokio::fs::File::open(path).await?),
    };
    let next = |(mut file, bar): (Box<dyn AsyncRead + Send + Unpin>, ProgressBar)| async move {
        let mut bytes = BytesMut::with_capacity(READ_BYTES);
        let length =
            file.read_buf(&mut bytes).await.map_err(|cause| Error::external(format!("cannot read it: {cause}")))?;
        bar.inc(length as u64);
        Ok((length > 0).then(|| (bytes.freeze(), (file, bar))))
    };
    Ok(stream::try_unfold((file, bar.clone()), next).boxed())
}
