//! `information_schema.loads`, `SHOW LOAD` and `SHOW ROUTINE LOAD`, with StarRocks' columns.

use chrono::{DateTime, NaiveDateTime, SubsecRound, Utc};
use datafusion::arrow::array::RecordBatch;
use hydrofoil_catalog::masked;
use hydrofoil_conf::{Error, Properties, Result, TimeZone};
use hydrofoil_load::{LoadKind, LoadReport, RoutineLoad, RoutineState};
use serde_json::json;

use super::Columns;
use crate::Instance;
use crate::listing::{NUMBER, Row, TEXT, TIME, row, schema, table};

pub(super) const COLUMNS: Columns = &[
    ("ID", NUMBER),
    ("LABEL", TEXT),
    ("PROFILE_ID", TEXT),
    ("DB_NAME", TEXT),
    ("TABLE_NAME", TEXT),
    ("USER", TEXT),
    ("WAREHOUSE", TEXT),
    ("STATE", TEXT),
    ("PROGRESS", TEXT),
    ("TYPE", TEXT),
    ("PRIORITY", TEXT),
    ("SCAN_ROWS", NUMBER),
    ("SCAN_BYTES", NUMBER),
    ("FILTERED_ROWS", NUMBER),
    ("UNSELECTED_ROWS", NUMBER),
    ("SINK_ROWS", NUMBER),
    ("RUNTIME_DETAILS", TEXT),
    ("CREATE_TIME", TIME),
    ("LOAD_START_TIME", TIME),
    ("LOAD_COMMIT_TIME", TIME),
    ("LOAD_FINISH_TIME", TIME),
    ("PROPERTIES", TEXT),
    ("ERROR_MSG", TEXT),
    ("TRACKING_SQL", TEXT),
    ("REJECTED_RECORD_PATH", TEXT),
    // The names that StarRocks had before 3.4.
    ("JOB_ID", NUMBER),
    ("DATABASE_NAME", TEXT),
];

const SHOW_LOAD: Columns = &[
    ("JobId", NUMBER),
    ("Label", TEXT),
    ("State", TEXT),
    ("Progress", TEXT),
    ("Type", TEXT),
    ("Priority", TEXT),
    ("ScanRows", NUMBER),
    ("FilteredRows", NUMBER),
    ("UnselectedRows", NUMBER),
    ("SinkRows", NUMBER),
    ("EtlInfo", TEXT),
    ("TaskInfo", TEXT),
    ("ErrorMsg", TEXT),
    ("CreateTime", TIME),
    ("EtlStartTime", TIME),
    ("EtlFinishTime", TIME),
    ("LoadStartTime", TIME),
    ("LoadFinishTime", TIME),
    ("URL", TEXT),
    ("JobDetails", TEXT),
];

const SHOW_ROUTINE_LOAD: Columns = &[
    ("Id", NUMBER),
    ("Name", TEXT),
    ("CreateTime", TIME),
    ("PauseTime", TIME),
    ("EndTime", TIME),
    ("DbName", TEXT),
    ("TableName", TEXT),
    ("State", TEXT),
    ("DataSourceType", TEXT),
    ("CurrentTaskNum", NUMBER),
    ("JobProperties", TEXT),
    ("DataSourceProperties", TEXT),
    ("CustomProperties", TEXT),
    ("Statistic", TEXT),
    ("Progress", TEXT),
    ("TimestampProgress", TEXT),
    ("ReasonOfStateChanged", TEXT),
    ("ErrorLogUrls", TEXT),
    ("TrackingSQL", TEXT),
    ("OtherMsg", TEXT),
    ("LatestSourcePosition", TEXT),
];

const NOTHING: Option<&str> = None;

/// `CREATE_TIME` keeps its microseconds, here and in `SHOW LOAD`, so that loads within one second can be ordered.
pub(super) fn rows(instance: &Instance, zone: &TimeZone) -> Result<Vec<Row>> {
    let line = |load: &LoadReport| {
        row![
            load.id,
            &load.label,
            NOTHING,
            &load.database,
            load.tables.join(","),
            &load.user,
            "default_warehouse",
            in_capitals(load.state),
            format!("{}%", load.percent()),
            in_capitals(load.kind),
            "NORMAL",
            load.counts.total(),
            load.counts.bytes,
            load.counts.rejected,
            load.counts.unselected,
            load.counts.loaded,
            json!({"txn_id": load.id, "file_num": load.files, "file_size": load.file_bytes}).to_string(),
            zone.wall_clock(load.created),
            shown(zone, load.started),
            shown(zone, load.finished.filter(|_| load.error.is_none())),
            shown(zone, load.finished),
            json!({"timeout": load.timeout_seconds, "max_filter_ratio": load.max_filter_ratio}).to_string(),
            load.error.as_ref(),
            NOTHING,
            load.rejected.map(|name| instance.loads.rejected_address(name, None)),
            load.id,
            &load.database,
        ]
    };
    Ok(instance.loads.reports()?.iter().map(line).collect())
}

pub(crate) fn shown_loads(instance: &Instance, database: &str, zone: &TimeZone) -> Result<RecordBatch> {
    let line = |load: &LoadReport| {
        let (counts, started) = (load.counts, shown(zone, load.started));
        row![
            load.id,
            &load.label,
            in_capitals(load.state),
            format!("ETL:100%; LOAD:{}%", load.percent()),
            in_capitals(load.kind),
            "NORMAL",
            counts.total(),
            counts.rejected,
            counts.unselected,
            counts.loaded,
            format!("unselected.rows={}; dpp.abnorm.ALL={}; dpp.norm.ALL={}", counts.unselected, counts.rejected, counts.loaded),
            format!("resource:N/A; timeout(s):{}; max_filter_ratio:{:?}", load.timeout_seconds, load.max_filter_ratio),
            load.error.as_ref(),
            zone.wall_clock(load.created),
            started,
            started,
            started,
            shown(zone, load.finished),
            load.rejected.map(|name| instance.loads.rejected_address(name, None)),
            json!({"FileNumber": load.files, "FileSize": load.file_bytes, "ScanBytes": counts.bytes, "ScanRows": counts.total()}).to_string(),
        ]
    };
    let reports = instance.loads.reports()?;
    let wanted = reports.iter().filter(|load| load.kind != LoadKind::Stream && load.database == database);
    table(schema(SHOW_LOAD), &wanted.map(line).collect::<Vec<_>>())
}

pub(crate) fn routine_loads(
    instance: &Instance,
    database: &str,
    name: Option<&str>,
    all: bool,
    zone: &TimeZone,
) -> Result<RecordBatch> {
    let line = |job: &RoutineLoad| {
        let (status, counts) = (instance.loads.routine_status(job), job.counts);
        let custom = masked(&job.kafka)
            .into_iter()
            .filter_map(|(key, value)| Some((key.strip_prefix("property.")?.to_owned(), value)));
        let partitions: Vec<_> = job.offsets.keys().map(i32::to_string).collect();
        let source = json!({"topic": job.kafka.get("kafka_topic"), "currentKafkaPartitions": partitions.join(","), "brokerList": job.kafka.get("kafka_broker_list")});
        let statistic = json!({
            "receivedBytes": counts.bytes,
            "totalRows": counts.total(),
            "loadedRows": counts.loaded,
            "errorRows": counts.rejected,
            "unselectedRows": counts.unselected,
            "committedTaskNum": job.batches,
        });
        // The last offset that was read.
        let last = |next: i64| if next == 0 { "OFFSET_ZERO".to_owned() } else { (next - 1).to_string() };
        let progress: Properties =
            job.offsets.iter().map(|(partition, next)| (partition.to_string(), last(*next))).collect();
        let ends: Properties =
            status.ends.iter().map(|(partition, end)| (partition.to_string(), end.to_string())).collect();
        row![
            job.id,
            &job.name,
            shown(zone, Some(job.created)),
            shown(zone, job.halted.filter(|_| job.state == RoutineState::Paused)),
            shown(zone, job.halted.filter(|_| job.state == RoutineState::Stopped)),
            &job.database,
            &job.table,
            in_capitals(job.state),
            "KAFKA",
            u64::from(job.state == RoutineState::Running),
            json!(job.options).to_string(),
            source.to_string(),
            json!(custom.collect::<Properties>()).to_string(),
            statistic.to_string(),
            json!(progress).to_string(),
            "{}",
            job.reason.clone().unwrap_or_default(),
            job.rejected.map(|name| instance.loads.rejected_address(name, None)).unwrap_or_default(),
            "",
            status.trouble.unwrap_or_default(),
            json!(ends).to_string(),
        ]
    };
    let mut jobs = RoutineLoad::all(&instance.storage.metadata().snapshot())?;
    jobs.retain(|job| {
        job.database == database && name.is_none_or(|name| name == job.name) && (all || !job.has_ended())
    });
    match name {
        Some(name) if jobs.is_empty() => Err(Error::invalid(format!(
            "database `{database}` has no Routine Load `{name}`, or it has ended; SHOW ALL ROUTINE LOAD lists them"
        ))),
        _ => table(schema(SHOW_ROUTINE_LOAD), &jobs.iter().map(line).collect::<Vec<_>>()),
    }
}

pub(super) fn in_capitals(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_uppercase()
}

pub(super) fn shown(zone: &TimeZone, time: Option<DateTime<Utc>>) -> Option<NaiveDateTime> {
    time.map(|time| zone.wall_clock(time.trunc_subsecs(0)))
}
