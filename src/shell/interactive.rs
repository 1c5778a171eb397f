//! The shell at a terminal: line editing, history, timings and Ctrl-C.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use hydrofoil_server::Script;
use hydrofoil_session::split_statements;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::task::AbortOnDropHandle;

use super::{Client, Format, Printer, report};

const PROMPT: &str = "hydrofoil> ";
const CONTINUATION_PROMPT: &str = "        -> ";
const HISTORY_ENTRIES: usize = 1000;
/// Input that holds one of these, in any letter case, stays out of the history.
const SECRET_MARKERS: &[&str] = &[
    "password",
    "identified",
    "secret",
    "credential",
    "token",
    "access_key",
    "access-key",
    "shared_key",
    "private_key",
];

pub async fn run(client: &mut Client, format: Format) -> Result<()> {
    let mut editor = Editor::open()?;
    writeln!(
        io::stderr(),
        "Hydrofoil {}. End a statement with ; and leave with exit or Ctrl-D.",
        env!("CARGO_PKG_VERSION")
    )?;
    while let Some(input) = editor.read(client)? {
        match run_input(client, &input, format).await {
            Ok(()) => {}
            Err(error) if !client.is_connected() || error.is::<io::Error>() => return Err(error),
            Err(error) => report(&error),
        }
    }
    Ok(())
}

async fn run_input(client: &mut Client, input: &str, format: Format) -> Result<()> {
    let (mut interrupts, cancel) = (signal(SignalKind::interrupt())?, client.canceller());
    // A task of its own, because this one may be busy printing.
    let _listener = AbortOnDropHandle::new(tokio::spawn(async move {
        while interrupts.recv().await.is_some() {
            if let Err(error) = cancel().await {
                report(&error.context("cannot cancel the statement"));
            }
        }
    }));
    let mut script = Script::new(input);
    while let Some(statement) = script.next(client.variables()) {
        let started = Instant::now();
        let summary = match client.execute(statement, &mut Printer::new(format, io::stdout())).await? {
            None => "OK".to_owned(),
            Some(1) => "1 row".to_owned(),
            Some(count) => format!("{count} rows"),
        };
        writeln!(io::stderr(), "{summary} ({:.1?})\n", started.elapsed())?;
    }
    Ok(())
}

struct Editor {
    lines: DefaultEditor,
    /// rustyline makes the file readable by its owner alone.
    history_file: Option<PathBuf>,
}

impl Editor {
    fn open() -> Result<Self> {
        let mut lines =
            DefaultEditor::with_config(rustyline::Config::builder().max_history_size(HISTORY_ENTRIES)?.build())?;
        let history_file = std::env::home_dir().map(|home| home.join(".hydrofoil_history"));
        if let Some(file) = &history_file {
            // There is none on the first run. Any other fault shows when the file is written.
            lines.load_history(file).ok();
        }
        Ok(Self { lines, history_file })
    }

    /// Lines up to one that ends a statement, or `None` when the user leaves.
    fn read(&mut self, client: &Client) -> Result<Option<String>> {
        let mut input = String::new();
        loop {
            let line = match self.lines.readline(if input.is_empty() { PROMPT } else { CONTINUATION_PROMPT }) {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => {
                    input.clear();
                    continue;
                }
                Err(ReadlineError::Eof) => return Ok(None),
                Err(error) => return Err(error.into()),
            };
            if input.is_empty() && matches!(&*line.trim().trim_end_matches(';').to_lowercase(), "exit" | "quit" | "\\q")
            {
                return Ok(None);
            }
            input.push_str(&line);
            input.push('\n');
            let (_, unfinished) = split_statements(&input, client.variables());
            if unfinished.trim().is_empty() {
                self.remember(input.trim());
                return Ok(Some(input));
            }
        }
    }

    fn remember(&mut self, input: &str) {
        let lower_case = input.to_lowercase();
        if SECRET_MARKERS.iter().any(|marker| lower_case.contains(marker)) {
            return;
        }
        let added = self.lines.add_history_entry(input);
        if let Some(file) = &self.history_file
            && let Err(error) = added.and_then(|_| self.lines.append_history(file))
        {
            tracing::warn!("history is not saved, as {} cannot be written: {error}", file.display());
            self.history_file = None;
        }
    }
}
