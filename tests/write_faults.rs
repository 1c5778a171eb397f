//! Fails each storage call of each kind of write in turn, and then cuts the power: what was not synced is lost.
//!
//! The tables must then be as before the write or as after it, as its label says, and as after it if it succeeded.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hydrofoil_conf::Result;
use hydrofoil_storage::{DiskCall, Model};
use hydrofoil_tables::{LabelState, Tables};
use tempfile::TempDir;

use crate::harness::{Harness, block_on};
use crate::table_model::{Load, TableModel};

#[derive(Debug, Clone, Copy)]
enum Action {
    LoadBoth,
    Prepare,
    CommitPrepared,
    Compact,
    Rewrite,
}

#[derive(Default)]
struct Power {
    calls: usize,
    unsynced_bytes: HashSet<PathBuf>,
    unsynced_names: HashSet<PathBuf>,
}

#[test]
fn a_write_that_meets_one_fault_can_be_repeated() {
    block_on(sweep(false));
}

#[test]
fn a_write_that_is_cut_off_is_whole_or_absent() {
    block_on(sweep(true));
}

async fn sweep(is_lasting: bool) {
    let mut harness = Harness::with_own_lake().await;
    let buckets = "DISTRIBUTED BY HASH (a) BUCKETS 1";
    let mut before = [
        TableModel::create(&mut harness, "keyed", Model::Primary, 1, buckets).await,
        TableModel::create(&mut harness, "sums", Model::Aggregate, 2, buckets).await,
    ];
    let tables = Arc::clone(harness.instance.native_tables());
    Load::of(0..20, 1).commit(&tables, &before[0].find(&tables), None).await.unwrap();
    before[0].apply(&Load::of(0..20, 1));
    drop(tables);
    let mut start = closed(harness).await;

    for action in [Action::LoadBoth, Action::Prepare, Action::CommitPrepared, Action::Compact, Action::Rewrite] {
        let mut after = before.clone();
        action.apply(&mut after);
        for fault in 0.. {
            let context = format!("{action:?}, call {fault}");
            let harness = Harness::open(copy_of(&start)).await;
            let (tables, power) =
                (Arc::clone(harness.instance.native_tables()), Arc::new(Mutex::new(Power::default())));
            let watching = Arc::clone(&power);
            tables.storage.disk().watch(move |call| watching.lock().unwrap().note(call, fault, is_lasting));
            let mut outcome = action.run(&tables, &before).await;
            _ = tables.storage.collect_garbage();
            let was_hit = power.lock().unwrap().calls > fault;
            if let Err(error) = &outcome {
                assert!(error.message.contains("No space left"), "{context}: {error}");
                if !is_lasting && action.has_happened(&tables).await != Some(true) {
                    action.run(&tables, &before).await.unwrap();
                    outcome = Ok(());
                }
            }
            drop(tables);
            let directory = closed(harness).await;
            power.lock().unwrap().cut();

            let mut harness = Harness::open(directory).await;
            let has_happened = action.has_happened(harness.instance.native_tables()).await;
            assert!(outcome.is_err() || has_happened != Some(false), "{context}");
            for table in if has_happened == Some(false) { &before } else { &after } {
                table.check(&mut harness, &context).await;
            }
            if !was_hit {
                assert!(fault >= 2, "{context}");
                start = closed(harness).await;
                break;
            }
            // The files of prepared writes and of the key index are read only by a commit.
            let (tables, mut expected) = (Arc::clone(harness.instance.native_tables()), before[0].clone());
            if let (Action::Prepare, Some(true)) | (Action::CommitPrepared, Some(false)) = (action, has_happened) {
                Action::CommitPrepared.run(&tables, &before).await.unwrap();
                expected.apply(&second_load());
                expected.check(&mut harness, &context).await;
            }
            let everything = Load::default().deleting(0..100);
            everything.commit(&tables, &expected.find(&tables), None).await.unwrap();
            assert_eq!(expected.stored(&mut harness).await.len(), 0, "{context}");
            drop(tables);
            closed(harness).await;
        }
        before = after;
    }
}

fn first_load() -> Load {
    Load::of(15..30, 2).deleting(0..2)
}

fn second_load() -> Load {
    let mut load = Load::of(28..35, 3);
    load.options.columns = Some(vec![0, 4]);
    load
}

impl Action {
    async fn run(self, tables: &Arc<Tables>, [keyed, sums]: &[TableModel; 2]) -> Result<()> {
        let keyed = keyed.find(tables);
        match self {
            Self::LoadBoth => {
                let mut write = tables.begin("db", Some("first")).await?;
                first_load().add_to(&mut write, &keyed).await?;
                first_load().add_to(&mut write, &sums.find(tables)).await?;
                write.commit(|_| Ok(())).await
            }
            Self::Prepare => {
                let mut write = tables.begin("db", Some("second")).await?;
                second_load().add_to(&mut write, &keyed).await?;
                write.prepare(Duration::from_secs(3600)).await
            }
            Self::CommitPrepared => tables.prepared("db", "second")?.unwrap().commit(|_| Ok(())).await,
            Self::Compact => tables.compact(&keyed).await,
            Self::Rewrite => {
                let mut next = (*keyed.definition).clone();
                next.sort_key = vec![next.columns[4].id];
                tables.rewrite(&keyed, &|_| Ok(next.clone()), &Ok, |_| Ok(())).await
            }
        }
    }

    fn apply(self, tables: &mut [TableModel; 2]) {
        match self {
            Self::LoadBoth => tables.iter_mut().for_each(|table| table.apply(&first_load())),
            Self::CommitPrepared => tables[0].apply(&second_load()),
            Self::Prepare | Self::Compact | Self::Rewrite => {}
        }
    }

    /// By its label, if it has one.
    async fn has_happened(self, tables: &Tables) -> Option<bool> {
        let (label, wanted) = match self {
            Self::LoadBoth => ("first", LabelState::Committed),
            Self::Prepare => ("second", LabelState::Prepared),
            Self::CommitPrepared => ("second", LabelState::Committed),
            Self::Compact | Self::Rewrite => return None,
        };
        Some(tables.label_state("db", label).await.unwrap().is_some_and(|label| label.state == wanted))
    }
}

impl Power {
    fn note(&mut self, call: DiskCall, fault: usize, is_lasting: bool) -> io::Result<()> {
        self.calls += 1;
        if self.calls == fault + 1 || (is_lasting && self.calls > fault) {
            return Err(io::Error::other("No space left on device"));
        }
        match call {
            DiskCall::CreateFolder(path) if !path.exists() => _ = self.unsynced_names.insert(path.to_owned()),
            DiskCall::Write(path) => {
                self.unsynced_bytes.insert(path.to_owned());
                self.unsynced_names.insert(path.to_owned());
            }
            DiskCall::Sync(path) => {
                self.unsynced_bytes.remove(path);
                self.unsynced_names.retain(|name| name.parent() != Some(path));
            }
            _ => {}
        }
        Ok(())
    }

    fn cut(&self) {
        for path in self.unsynced_bytes.iter().filter(|path| path.exists()) {
            std::fs::write(path, "").unwrap();
        }
        for path in &self.unsynced_names {
            _ = std::fs::remove_file(path).or_else(|_| std::fs::remove_dir_all(path));
        }
    }
}

async fn closed(harness: Harness) -> TempDir {
    harness.instance.native_tables().close(false).await;
    harness.instance.close().await;
    harness.directory
}

fn copy_of(directory: &TempDir) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    assert!(
        Command::new("cp").arg("-R").arg(directory.path().join("data")).arg(copy.path()).status().unwrap().success()
    );
    copy
}
