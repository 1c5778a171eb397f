//! `hydrofoil sql`: scripts and the interactive shell, in this process or on a server.

mod client;
mod interactive;
mod output;
mod remote;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use hydrofoil_conf::Config;
use hydrofoil_server::Script;

pub use client::Client;
pub use output::{Format, Printer, printable};

use crate::destination::{Destination, DestinationOptions};
use crate::serve::with_instance;
use remote::Remote;

pub const PASSWORD_VARIABLE: &str = "HYDROFOIL_PASSWORD";

#[derive(Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    destination: DestinationOptions,
    /// The server's MySQL port [default with --host: 9030]
    #[arg(long, short = 'P', conflicts_with = "InstanceOptions")]
    port: Option<u16>,
    /// Start in this DATABASE or CATALOG.DATABASE
    #[arg(long, short = 'D', value_name = "NAME")]
    database: Option<String>,
    /// Run these statements and exit
    #[arg(long, short, value_name = "SQL", allow_hyphen_values = true, conflicts_with = "file")]
    execute: Option<String>,
    /// Run the statements in this UTF-8 file and exit
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// How to print results
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

pub async fn run(options: Options) -> Result<()> {
    let script = read_script(&options)?;
    let drive = async |mut client: Client| {
        match &script {
            Some(script) => run_script(&mut client, script, options.format).await?,
            None => interactive::run(&mut client, options.format).await?,
        }
        // Not after an error, since a polite close first reads the rest of an unfinished result.
        client.close().await;
        Ok(())
    };
    let (host, user, password) = match options.destination.choose(options.port)? {
        Destination::Remote { host, user, password } => (host, user, password),
        Destination::Embedded(config) => {
            return with_instance(&config, async |instance| {
                instance.keep_tables_in_memory();
                let mut session = instance.local_session();
                if let Some(database) = &options.database {
                    session.use_database(database).await?;
                }
                drive(Client::Embedded(Box::new(session))).await
            })
            .await;
        }
    };
    let port = options.port.unwrap_or(Config::default().mysql_port);
    let remote = Remote::connect(&host, port, &user, password, options.database);
    drive(Client::Remote(Box::new(remote.await?))).await
}

pub fn report(error: &anyhow::Error) {
    writeln!(io::stderr(), "error: {}", printable(&format!("{error:#}"))).ok();
}

/// `None` asks for the interactive shell.
fn read_script(options: &Options) -> Result<Option<String>> {
    let (source, text) = match (&options.execute, &options.file) {
        (Some(sql), _) => return Ok(Some(sql.clone())),
        (_, Some(path)) => (path.display().to_string(), std::fs::read_to_string(path)),
        _ if io::stdin().is_terminal() => return Ok(None),
        _ => ("standard input".to_owned(), io::read_to_string(io::stdin())),
    };
    let not_utf8 = || anyhow!("{source} is not UTF-8 text; save it with the UTF-8 encoding");
    match text {
        // UTF-16 without a byte order mark passes for UTF-8, with a zero in every other byte.
        Ok(text) if text.bytes().take(2).any(|byte| byte == 0) => Err(not_utf8()),
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(not_utf8()),
        Err(error) => Err(error).with_context(|| format!("cannot read {source}")),
    }
}

pub fn password(asks: bool) -> Result<Option<String>> {
    if !asks {
        return Ok(std::env::var(PASSWORD_VARIABLE).ok());
    }
    let terminal = console::Term::stderr();
    ensure!(terminal.is_term(), "--password needs a terminal; set {PASSWORD_VARIABLE} instead");
    terminal.write_str("Password: ")?;
    Ok(Some(terminal.read_secure_line()?))
}

/// Stops at the first error.
async fn run_script(client: &mut Client, text: &str, format: Format) -> Result<()> {
    let mut script = Script::new(text);
    while let Some(statement) = script.next(client.variables()) {
        client.execute(statement, &mut Printer::new(format, io::stdout())).await.map_err(|error| {
            let before = &text[..statement.as_ptr().addr() - text.as_ptr().addr()];
            match before.matches('\n').count() {
                0 => error,
                line_breaks => error.context(format!("in the statement at line {}", line_breaks + 1)),
            }
        })?;
    }
    Ok(())
}
