//! Broker Load: files from any store into several tables, in the background and in one transaction.

use std::sync::Arc;
use std::time::Duration;

use datafusion::logical_expr::TableSource;
use futures::{StreamExt, TryStreamExt};
use hydrofoil_catalog::FileSet;
use hydrofoil_conf::{
    DEFAULT_CATALOG, Error, Properties, PropertyReader, Result, TableName, Variables, quote_identifier,
};
use hydrofoil_engine::{Pins, ScanSource, Settings, pin_files};
use hydrofoil_sql::{BrokerLoad, Context, FileSource, Relation, Relations, Scope, Statement, bind, lex};
use hydrofoil_tables::{Table, Write};

use crate::job::{Job, cancelled};
use crate::options::{FILE_FORMATS, Format, GivenOptions, Options, read_seconds};
use crate::pipeline::{self, Content, Fields, Input, Mapping, Origin, Piece, Tally};
use crate::{LoadKind, LoadReport, LoadState, Loads};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(4 * 3600);
/// To tell whether a load is large enough for workers.
const TEXT_BYTES_PER_ROW: u64 = 100;

/// The names that StarRocks' broker process has for a catalog's properties.
const OLDER_NAMES: [(&str, &str); 9] = [
    ("username", "hadoop.username"),
    ("kerberos_principal", "hadoop.kerberos.principal"),
    ("kerberos_keytab", "hadoop.kerberos.keytab"),
    ("fs.s3a.access.key", "aws.s3.access_key"),
    ("fs.s3a.secret.key", "aws.s3.secret_key"),
    ("fs.s3a.endpoint", "aws.s3.endpoint"),
    ("fs.oss.accessKeyId", "aliyun.oss.access_key"),
    ("fs.oss.accessKeySecret", "aliyun.oss.secret_key"),
    ("fs.oss.endpoint", "aliyun.oss.endpoint"),
];

/// One path of one `DATA INFILE`.
struct Part {
    table: Table,
    options: Options,
    given: GivenOptions,
    /// As `FILES()` takes them.
    files: Properties,
    is_format_chosen: bool,
}

impl Loads {
    /// `defaults` are the session's options, such as its time zone. Its `variables` choose the workers.
    pub async fn submit(
        self: &Arc<Self>,
        database: &str,
        load: BrokerLoad,
        (defaults, variables): (Properties, Variables),
        user: &str,
    ) -> Result<()> {
        let mut properties = PropertyReader::new(&load.properties);
        let timeout = read_seconds(&mut properties, "timeout")?.unwrap_or(DEFAULT_TIMEOUT);
        let mut parts = Vec::new();
        for source in &load.sources {
            let given = defaults.iter().chain(&load.properties).chain(&source.options);
            let given: Properties = given.map(|(key, value)| (key.clone(), value.clone())).collect();
            for path in &source.paths {
                parts.push(self.part(database, source, path, given.clone(), &load.broker)?);
            }
        }
        let write = self.tables.begin(database, load.label.last().map(String::as_str)).await?;
        let job = self.new_job(LoadKind::Broker, &write, database, user, timeout);
        let mut names: Vec<_> = load.sources.iter().map(|source| source.table.clone()).collect();
        names.sort();
        names.dedup();
        job.report.lock().tables = names;

        let (loads, (saved, is_saved)) = (Arc::clone(self), tokio::sync::oneshot::channel());
        self.background.spawn(async move {
            let metadata = loads.tables.storage.metadata();
            let first =
                metadata.update(|change| LoadReport::forget_oldest(change).and(job.report().save(change))).await;
            _ = saved.send(first.clone());
            let outcome = async { first.map(|()| loads.run_broker(&job, write, parts, &variables))?.await }.await;
            if outcome.is_err() {
                let mut report = job.report();
                report.end(&outcome);
                // A commit that reported a failure may have landed all the same.
                let saved =
                    metadata.update(|change| if report.is_finished_in(change)? { Ok(()) } else { report.save(change) });
                _ = saved.await.inspect_err(|error| tracing::warn!("{error}"));
            }
            job.end(&outcome);
        });
        is_saved.await.map_err(Error::internal)?
    }

    /// Returns once the load has ended.
    pub async fn cancel(&self, database: &str, label: &str) -> Result<()> {
        let is_wanted = |job: &&Arc<Job>| {
            let report = job.report.lock();
            report.database == database && report.label == label && !job.settled.is_cancelled()
        };
        let job = self.jobs.lock().values().find(is_wanted).cloned();
        let unknown =
            || Error::invalid(format!("no load `{label}` is running in database `{database}`; SHOW LOAD lists them"));
        let job = job.ok_or_else(unknown)?;
        job.stop(cancelled());
        job.settled.cancelled().await;
        if job.report().state == LoadState::Cancelled { Ok(()) } else { Err(unknown()) }
    }

    fn part(
        &self,
        database: &str,
        source: &FileSource,
        path: &str,
        mut given: Properties,
        broker: &Properties,
    ) -> Result<Part> {
        let is_format_chosen = given.contains_key("format");
        given.entry("format".to_owned()).or_insert_with(|| format_of(path).to_owned());
        let given = GivenOptions {
            properties: given,
            zone: self.time_zone.clone(),
            format: None,
            path_columns: source.path_columns.clone(),
            is_negative: source.is_negative,
        };
        let options = given.read()?;

        let mut files = Properties::new();
        // Without Kerberos, HDFS takes no password.
        for (key, value) in
            broker.iter().filter(|(key, value)| *key != "password" && (*key != "username" || !value.is_empty()))
        {
            let renamed = OLDER_NAMES.iter().find(|(older, _)| older == key).map_or(key.as_str(), |(_, name)| name);
            files.insert(renamed.to_owned(), value.clone());
        }
        if let Some(key) = files.keys().find(|key| {
            ["path", "format", "columns_from_path", "nanoseconds"].contains(&key.as_str()) || key.starts_with("csv.")
        }) {
            return Err(Error::invalid(format!(
                "\"{key}\" is no property of a store; describe the files after DATA INFILE"
            )));
        }
        files.insert("path".to_owned(), path.to_owned());
        files.insert("nanoseconds".to_owned(), if options.is_strict { "refuse" } else { "cut" }.to_owned());
        if !source.path_columns.is_empty() {
            files.insert("columns_from_path".to_owned(), source.path_columns.join(","));
        }
        Ok(Part {
            table: self.tables.find(&TableName::new(DEFAULT_CATALOG, database, &source.table))?,
            options,
            given,
            files,
            is_format_chosen,
        })
    }

    async fn run_broker(&self, job: &Job, mut write: Write, parts: Vec<Part>, variables: &Variables) -> Result<()> {
        let outcome = async {
            let _slot = job.guard(async { self.broker_slots.acquire().await.map_err(Error::internal) }).await?;
            let (ratio, write) = (parts.first().and_then(|part| part.options.max_filter_ratio), &mut write);
            let work = |tally| async move { self.add_parts(job, write, parts, variables, &tally).await };
            self.tallied(job, ratio.unwrap_or(0.0), work).await.0
        };
        if let Err(error) = outcome.await {
            return write.abort().await.and(Err(error));
        }
        let mut report = job.report();
        report.end(&Ok(()));
        write.commit(move |change| report.save(change)).await
    }

    async fn add_parts(
        &self,
        job: &Job,
        write: &mut Write,
        parts: Vec<Part>,
        variables: &Variables,
        tally: &Arc<Tally>,
    ) -> Result<()> {
        let mut listed = Vec::new();
        for mut part in parts {
            let mut files = self.list(&part).await?;
            let named = Format::named(format_of(&files.files()[0].path));
            if !part.is_format_chosen && named != part.options.format {
                (part.options.format, part.given.format) = (named, Some(named));
                files = self.list(&part).await?;
            }
            let mut report = job.report.lock();
            report.files += files.files().len() as u64;
            report.file_bytes += files.files().iter().map(|file| file.size).sum::<u64>();
            listed.push((part, files));
        }
        for (part, files) in listed {
            let settings =
                if part.table.suits_workers() { Settings::of_session(variables) } else { Settings::default() };
            match part.options.format {
                Format::Parquet | Format::Orc => self.add_columnar(write, (part, files), settings, tally).await?,
                _ => self.add_text(write, (part, files), settings, tally).await?,
            }
        }
        Ok(())
    }

    async fn list(&self, part: &Part) -> Result<FileSet> {
        let format = match part.options.format {
            Format::Parquet => "parquet",
            Format::Orc => "orc",
            _ => "csv",
        };
        let mut properties = part.files.clone();
        properties.insert("format".to_owned(), format.to_owned());
        FileSet::list(&properties, Arc::clone(&self.bytes), self.tables.storage.path()).await
    }

    async fn add_text(
        &self,
        write: &mut Write,
        (Part { table, options, given, .. }, files): (Part, FileSet),
        settings: Settings<'_>,
        tally: &Arc<Tally>,
    ) -> Result<()> {
        let mapping = Mapping::new(&self.tables, table, options.clone(), Fields::Listed)?;
        let listed = files.files().iter().map(|file| Ok((file.clone(), files.path_texts(file)?)));
        let listed = listed.collect::<Result<Vec<_>>>()?;
        let rows = files.files().iter().map(|file| file.size).sum::<u64>() / TEXT_BYTES_PER_ROW;
        if let Some(plan) = self.tables.engine.plan_for_source(rows, settings).await? {
            let source = (plan, Input::Text(listed), files.access());
            return pipeline::add_on_workers(&self.tables, write, (mapping, given), source, tally).await;
        }
        let pieces = pipeline::cut_files(files.access(), listed, (mapping.table.clone(), options), tally);
        pipeline::add(&self.tables, write, mapping, pieces, tally).await
    }

    /// Reads them as `SELECT ... FROM FILES()` does.
    async fn add_columnar(
        &self,
        write: &mut Write,
        (Part { table, options, given, .. }, files): (Part, FileSet),
        settings: Settings<'_>,
        tally: &Arc<Tally>,
    ) -> Result<()> {
        // The last row for a key wins.
        let settings =
            if table.definition.model == hydrofoil_storage::Model::Duplicate { settings } else { Settings::serial() };
        let variables = options.variables.clone();
        let name = TableName::new(DEFAULT_CATALOG, "load", "files");
        let version = pin_files(&files, &name).await?;
        let source = Files(ScanSource::table(Arc::clone(&version.info().schema)));
        let select = |columns: &str| {
            let Statement::Query(query) = lex(&format!("SELECT {columns} FROM `load`.`files`"), &variables)?.parse()?
            else {
                return Err(Error::internal("a SELECT is not a query"));
            };
            let context = Context {
                scope: &Scope::new(DEFAULT_CATALOG, None),
                variables: &variables,
                user_variables: &Default::default(),
                user: "",
                connection_id: 0,
                last_query_id: None,
                now: chrono::Utc::now(),
                lift_literals: false,
            };
            Ok(bind(&query, &context, &source)?.plan)
        };
        let schema = Arc::clone(select("*")?.schema().inner());
        let mapping = Mapping::new(&self.tables, table, options, Fields::Typed(Arc::clone(&schema)))?;
        let columns: Vec<_> = mapping.used.fields().iter().map(|field| quote_identifier(field.name())).collect();
        let logical = select(&if columns.is_empty() { "1".to_owned() } else { columns.join(", ") })?;
        let plan = self.tables.engine.plan_with(&logical, &Pins::from([(name, version)]), &[], settings).await?;
        let (all_bytes, all_rows) =
            (files.files().iter().map(|file| file.size).sum::<u64>(), plan.rows_to_read().max(1));
        if plan.is_for_workers() {
            let source = (plan, Input::Typed(schema, files.location().to_owned()), files.access());
            pipeline::add_on_workers(&self.tables, write, (mapping, given), source, tally).await?;
            tally.add_bytes(all_bytes);
            return Ok(());
        }

        // Progress is counted in bytes, of which each row has an equal share.
        let (counted, mut rows, mut bytes) = (Arc::clone(tally), 0, 0);
        let origin = Arc::new(Origin { name: Some(files.location().to_owned()), path_values: Vec::new() });
        let pieces = plan.execute()?.map_ok(move |batch| {
            rows = all_rows.min(rows + batch.num_rows() as u64);
            let reached = (u128::from(all_bytes) * u128::from(rows) / u128::from(all_rows)) as u64;
            counted.add_bytes(reached - std::mem::replace(&mut bytes, reached));
            Piece { origin: Arc::clone(&origin), content: Content::Typed(batch) }
        });
        pipeline::add(&self.tables, write, mapping, pieces.boxed(), tally).await
    }
}

struct Files(Arc<dyn TableSource>);

impl Relations for Files {
    fn relation(&self, _: &TableName) -> Result<Relation> {
        Ok(Relation::Table(Arc::clone(&self.0)))
    }
}

/// By the end of a name, such as `.json.gz`.
fn format_of(path: &str) -> &'static str {
    let name = path.rsplit('/').next().unwrap_or_default();
    let known = |extension: &str| FILE_FORMATS.into_iter().find(|format| format.eq_ignore_ascii_case(extension));
    name.split('.').skip(1).filter_map(known).last().unwrap_or("csv")
}
