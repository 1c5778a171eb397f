//! The bag law, over Delta logs that are written by hand beside a model of each file's rows.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::sync::Arc;

use hydrofoil_conf::AsOf;
use serde_json::{Value, json};

use crate::tests::Warehouse;
use crate::{Changes, Deletes, HistoryMark, Predicate, Split};

/// A file's name, and how many of its first rows are deleted.
type File = (String, usize);

struct Table {
    warehouse: Warehouse,
    rows: HashMap<String, Vec<u64>>,
    /// At each version.
    live: Vec<BTreeMap<String, usize>>,
}

impl Table {
    async fn new() -> Self {
        let warehouse = Warehouse::new().await;
        warehouse.create_delta("one", json!({"commitInfo": {}}));
        Self { warehouse, rows: HashMap::new(), live: vec![BTreeMap::new()] }
    }

    fn files(&self) -> Vec<File> {
        self.live.last().unwrap().clone().into_iter().collect()
    }

    fn rows_of<'a>(&self, files: impl IntoIterator<Item = (&'a String, &'a usize)>) -> Vec<u64> {
        let mut rows: Vec<_> = files.into_iter().flat_map(|(name, deleted)| &self.rows[name][*deleted..]).collect();
        rows.sort();
        rows.into_iter().copied().collect()
    }

    fn write(&mut self, rows: Vec<u64>) -> File {
        let name = format!("f{}", self.rows.len());
        self.rows.insert(name.clone(), rows);
        (name, 0)
    }

    fn commit(&mut self, is_change: bool, removed: &[File], added: &[File]) {
        let action = |kind: &str, (name, deleted): &File| {
            let vector = json!({"storageType": "p", "pathOrInlineDv": format!("file:///vectors/{name}.{deleted}"),
                "offset": 1, "sizeInBytes": 9, "cardinality": deleted});
            let stats = json!({"numRecords": self.rows[name].len()}).to_string();
            json!({kind: {"path": name, "partitionValues": {"day": null}, "size": 9, "modificationTime": 0,
                "dataChange": is_change, "stats": stats, "deletionVector": (*deleted > 0).then_some(vector)}})
        };
        let removes = removed.iter().map(|file| action("remove", file));
        let actions: Vec<Value> = removes.chain(added.iter().map(|file| action("add", file))).collect();
        self.warehouse.commit_delta(self.live.len() as u64, &actions);
        let mut live = self.live.last().unwrap().clone();
        live.retain(|name, _| removed.iter().all(|file| file.0 != *name));
        live.extend(added.iter().cloned());
        self.live.push(live);
    }

    fn append(&mut self) {
        let first = 10 * self.live.len() as u64;
        let file = self.write((first..first + 4).collect());
        self.commit(true, &[], &[file]);
    }

    fn delete(&mut self, file: &File) {
        let rest = (file.1 + 1 < self.rows[&file.0].len()).then(|| (file.0.clone(), file.1 + 1));
        self.commit(true, std::slice::from_ref(file), rest.as_slice());
    }

    fn compact(&mut self, files: &[File]) {
        let file = self.write(self.rows_of(files.iter().map(|(name, deleted)| (name, deleted))));
        self.commit(false, files, &[file]);
    }

    async fn version(&self, number: usize) -> (Vec<Arc<Split>>, Option<HistoryMark>) {
        let current = self.warehouse.pin("t").await.unwrap();
        let past = current.past(&AsOf::Version(number.to_string())).await.unwrap();
        (past.splits(&Predicate::Always).await.unwrap(), past.history_mark())
    }

    /// The files added and removed, and the compactions skipped. Asserts the bag law.
    async fn changes(&self, since: usize, earlier: &(Vec<Arc<Split>>, Option<HistoryMark>)) -> (String, String, usize) {
        let current = self.warehouse.pin("t").await.unwrap();
        let Changes { added, removed, skipped_compactions } =
            current.changes_since(&earlier.0, earlier.1.as_ref()).await.unwrap();
        let file = |split: &Arc<Split>| {
            let deleted = if let [Deletes::Vector { cardinality, .. }] = split.deletes[..] { cardinality } else { 0 };
            (split.file.path.rsplit('/').next().unwrap().to_owned(), deleted as usize)
        };
        let [added, removed] = [added, removed].map(|splits| splits.iter().map(file).collect::<Vec<_>>());
        let with = |version: &BTreeMap<_, _>, more: &[File]| {
            self.rows_of(version.iter().chain(more.iter().map(|(name, deleted)| (name, deleted))))
        };
        assert_eq!(with(&self.live[since], &added), with(self.live.last().unwrap(), &removed), "{:?}", self.live);
        let text = |mut files: Vec<File>| {
            files.sort();
            files.iter().map(|(name, deleted)| format!("{name}-{deleted}")).collect::<Vec<_>>().join(" ")
        };
        (text(added), text(removed), skipped_compactions)
    }

    async fn expect(&self, since: usize, expected: (&str, &str, usize)) {
        let (added, removed, skipped) = self.changes(since, &self.version(since).await).await;
        assert_eq!((&*added, &*removed, skipped), expected);
    }
}

#[tokio::test]
async fn compactions_are_left_out_while_the_log_shows_them() {
    let mut table = Table::new().await;
    table.append();
    table.append();
    table.compact(&table.files());
    table.expect(2, ("", "", 1)).await;
    table.expect(1, ("f1-0", "", 1)).await;
    table.expect(0, ("f2-0", "", 0)).await;
    table.delete(&table.files()[0]);
    table.compact(&table.files());
    table.expect(1, ("f1-0 f2-1", "f2-0", 2)).await;

    let first = table.version(1).await;
    let plain = ("f3-0".to_owned(), "f0-0".to_owned(), 0);
    assert_eq!(table.changes(1, &(first.0.clone(), None)).await, plain);
    assert_eq!(table.changes(1, &(first.0.clone(), table.version(2).await.1)).await, plain);
    let of_another_table = HistoryMark { table: "two".into(), commit: Some(1) };
    assert_eq!(table.changes(1, &(first.0.clone(), Some(of_another_table))).await, plain);
    fs::remove_file(table.warehouse.path(&format!("db/t/_delta_log/{:020}.json", 2))).unwrap();
    assert_eq!(table.changes(1, &first).await, plain);
}

#[tokio::test]
async fn a_commit_that_loses_rows_is_no_compaction_whatever_it_says() {
    let mut table = Table::new().await;
    table.append();
    let shorter = table.write(vec![10]);
    table.commit(false, &table.files(), &[shorter]);
    table.expect(1, ("f1-0", "f0-0", 0)).await;
}

#[tokio::test]
async fn a_commit_that_only_removes_uncounted_rows_is_no_compaction() {
    let mut table = Table::new().await;
    table.append();
    table.commit(false, &table.files(), &[]);
    let (splits, mark) = table.version(1).await;
    let uncounted = vec![Arc::new(Split { row_count: None, ..Split::clone(&splits[0]) })];
    assert_eq!(table.changes(1, &(uncounted, mark)).await, (String::new(), "f0-0".to_owned(), 0));
}

#[tokio::test]
async fn a_compaction_under_another_partitioning_is_a_change() {
    let mut table = Table::new().await;
    table.append();
    table.compact(&table.files());
    table.commit(true, &table.files(), &[]);
    let creation = fs::read(table.warehouse.path(&format!("db/t/_delta_log/{:020}.json", 0))).unwrap();
    let mut actions = serde_json::Deserializer::from_slice(&creation).into_iter::<Value>().map(Result::unwrap);
    let mut metadata = actions.find(|action| action.get("metaData").is_some()).unwrap();
    metadata["metaData"]["partitionColumns"] = json!([]);
    table.warehouse.commit_delta(4, &[metadata]);
    table.expect(1, ("", "f0-0", 0)).await;
}

#[tokio::test]
async fn the_bag_law_holds_for_any_sequence_of_commits() {
    for seed in 0..6 {
        let mut table = Table::new().await;
        table.append();
        for step in 0..12 {
            let (dice, files) = (xxhash_rust::xxh3::xxh3_64(&[seed, step]) as usize, table.files());
            let some = &files[(dice >> 8) % files.len().max(1)..];
            match dice % 8 {
                _ if files.is_empty() => table.append(),
                0 | 1 => table.append(),
                2 | 3 => table.delete(&some[0]),
                4 | 5 => table.compact(some),
                // As when statistics are recomputed.
                6 => table.commit(false, &[], some),
                _ => {
                    let restored: Vec<File> = table.live[1].clone().into_iter().collect();
                    let others: Vec<File> = files.into_iter().filter(|file| !restored.contains(file)).collect();
                    table.commit(true, &others, &restored);
                }
            }
        }
        for since in 0..table.live.len() {
            table.changes(since, &table.version(since).await).await;
        }
    }
}

#[test]
fn a_stored_mark_keeps_its_form() {
    let mark: HistoryMark = serde_json::from_str(r#"{"table": "id", "commit": -7}"#).unwrap();
    assert_eq!(mark, HistoryMark { table: "id".into(), commit: Some(-7) });
}
