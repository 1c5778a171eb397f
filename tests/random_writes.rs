//! Seeded loads, upserts, deletes, schema changes, compactions, moves and restarts, against a table in memory.
//!
//! The memory budget is small, so that larger loads take several runs, and those of many partitions go through the disk.

use std::sync::Arc;
use std::time::Duration;

use hydrofoil_conf::Config;
use hydrofoil_storage::Model;
use hydrofoil_tables::{LabelState, Overwrite, WriteOptions};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::harness::{Harness, block_on, setting};
use crate::table_model::{Load, Row, TableModel};

const STEPS_PER_SEED: u64 = 20;

#[test]
fn tables_hold_what_the_model_holds() {
    block_on(async {
        let first = setting("HYDROFOIL_FIRST_SEED", 0);
        for seed in first..first + setting("HYDROFOIL_CASES", 160).div_ceil(STEPS_PER_SEED) {
            Case::run(seed).await;
        }
    });
}

struct Case {
    random: StdRng,
    harness: Harness,
    table: TableModel,
    /// With their labels.
    prepared: Vec<(String, Vec<Load>)>,
}

fn config() -> Config {
    toml::from_str("query_memory = '4MiB'").unwrap()
}

impl Case {
    async fn run(seed: u64) {
        let (mut random, mut harness) = (StdRng::seed_from_u64(seed), Harness::with_own_lake_and(config()).await);
        let (model, key_width) = (Model::ALL[seed as usize % 4], 1 + (seed as usize / 4) % 2);
        let partitions = [
            "",
            "PARTITION BY RANGE (a) (PARTITION low VALUES LESS THAN ('50'), PARTITION high VALUES LESS THAN (MAXVALUE))",
            "PARTITION BY (b)",
        ];
        let partitions =
            partitions[if key_width == 2 && seed.is_multiple_of(3) { 2 } else { random.random_range(0..2) }];
        let order =
            if matches!(model, Model::Duplicate | Model::Primary) && random.random() { "ORDER BY (e, a)" } else { "" };
        let clauses = format!("{partitions} DISTRIBUTED BY HASH (a) BUCKETS {} {order}", random.random_range(1..4));
        let table = TableModel::create(&mut harness, "t", model, key_width, &clauses).await;
        let mut case = Self { random, harness, table, prepared: Vec::new() };
        case.harness.create_volume("v").await;
        for step in 0..STEPS_PER_SEED {
            if let Some((_, volume)) = [(6, "v"), (14, "builtin_storage_volume")].iter().find(|(at, _)| *at == step) {
                case.harness
                    .rows(&format!("ALTER TABLE default_catalog.db.t SET ('storage_volume' = '{volume}')"))
                    .await;
            }
            let action = case.random.random_range(0..16);
            case = case.step(action, format!("label-{step}")).await;
            case.harness.instance.native_tables().storage.volumes().collect_garbage().await.unwrap();
            case.table
                .check(&mut case.harness, &format!("HYDROFOIL_FIRST_SEED={seed}, step {step}, action {action}"))
                .await;
        }
        case.harness.instance.close().await;
    }

    async fn step(mut self, action: u32, label: String) -> Self {
        let tables = Arc::clone(self.harness.instance.native_tables());
        let table = self.table.find(&tables);
        let loads = Vec::from_iter((0..self.random.random_range(1..4)).map(|_| self.load()));
        let one_by_one = async {
            for load in &loads {
                load.commit(&tables, &table, None).await.unwrap();
            }
        };
        let mut applied = loads.clone();
        match action {
            0 => {
                drop(one_by_one);
                drop(tables);
                return Self { harness: self.harness.reopened_with(config()).await, ..self };
            }
            1 | 2 => tokio::join!(tables.compact(&table), one_by_one).0.unwrap(),
            3 => {
                let mut next = (*table.definition).clone();
                next.distribution.buckets = self.random.random_range(1..4);
                next.sort_key.reverse();
                if let Model::Duplicate | Model::Primary = next.model {
                    next.sort_key = vec![next.columns[*[0, 3, 4].choose(&mut self.random).unwrap()].id];
                }
                let redefine = |_: &hydrofoil_tables::Table| Ok(next.clone());
                tokio::join!(tables.rewrite(&table, &redefine, &Ok, |_| Ok(())), one_by_one).0.unwrap();
            }
            12 | 13 => {
                let alter =
                    format!("ALTER TABLE default_catalog.db.t {}", self.schema_change(table.columns().len() > 6));
                tokio::join!(self.harness.rows(&alter), one_by_one);
            }
            14 | 15 => {
                applied.clear();
                self.edit().await;
            }
            4 | 5 if !self.prepared.is_empty() => {
                let (label, loads) = self.prepared.swap_remove(0);
                let write = tables.prepared("db", &label).unwrap().unwrap();
                let (outcome, state) = match self.random.random_ratio(4, 5) {
                    true => (write.commit(|_| Ok(())).await, LabelState::Committed),
                    false => (write.abort().await, LabelState::Aborted),
                };
                outcome.unwrap();
                assert_eq!(tables.label_state("db", &label).await.unwrap().unwrap().state, state);
                applied = if state == LabelState::Committed { loads } else { Vec::new() };
            }
            _ => {
                let mut write = tables.begin("db", Some(&label)).await.unwrap();
                for load in &loads {
                    load.add_to(&mut write, &table).await.unwrap();
                }
                if action < 8 {
                    write.prepare(Duration::from_secs(3600)).await.unwrap();
                    self.prepared.push((label, std::mem::take(&mut applied)));
                } else {
                    write.commit(|_| Ok(())).await.unwrap();
                }
            }
        }
        applied.iter().for_each(|load| self.table.apply(load));
        self
    }

    /// None changes how the model's columns read.
    fn schema_change(&mut self, has_extra_column: bool) -> String {
        let aggregation = if self.table.model == Model::Aggregate { "MIN" } else { "" };
        match self.random.random_range(0..3) {
            0 => format!(
                "MODIFY COLUMN f {} {aggregation}",
                ["INT", "LARGEINT", "BIGINT"].choose(&mut self.random).unwrap()
            ),
            _ if has_extra_column => "DROP COLUMN g".to_owned(),
            _ => format!("ADD COLUMN g INT {aggregation} DEFAULT '5'"),
        }
    }

    async fn edit(&mut self) {
        let (remainder, kind) = (self.random.random_range(0..5), self.random.random_range(0..8));
        let (name, condition) = ("default_catalog.db.t", format!("WHERE a % 5 = {remainder}"));
        let matches = |row: &Row| row[0].is_some_and(|key| key % 5 == remainder);
        if kind == 0 {
            self.harness.rows(&format!("TRUNCATE TABLE {name}")).await;
            self.table.edit(|_| false);
        } else if kind < 4 {
            self.harness.rows(&format!("DELETE FROM {name} {condition}")).await;
            self.table.edit(|row| !matches(row));
        } else {
            self.harness.rows(&format!("UPDATE {name} SET e = e + 1 {condition}")).await;
            self.table.edit(|row| {
                row[4] = row[4].map(|value| value + i64::from(matches(row)));
                true
            });
        }
    }

    fn load(&mut self) -> Load {
        let (random, TableModel { model, key_width, .. }) = (&mut self.random, &self.table);
        let mut options = WriteOptions::default();
        let is_keyed = *model != Model::Duplicate;
        if is_keyed && random.random_ratio(1, 3) {
            let mut columns = Vec::from_iter((0..6).filter(|column| column < key_width || random.random()));
            columns.shuffle(random);
            options.columns = Some(columns);
        }
        let has_version = options.columns.as_ref().is_none_or(|columns| columns.contains(&4));
        if is_keyed && *model != Model::Aggregate && has_version && random.random_ratio(1, 3) {
            options.merge_condition = Some(4);
        }
        if random.random_ratio(1, 20) {
            options.overwrite = Overwrite::All;
        }
        let count = if random.random_ratio(1, 12) { 6000 } else { random.random_range(0..60) };
        let (first_key, deletes) = (*[-20, 40, 90].choose(random).unwrap(), *[0.0, 0.0, 0.2].choose(random).unwrap());
        let keys = first_key..first_key + if *key_width == 1 { 30 + count } else { 30 };
        let mut row = || {
            let mut row = [(); 6].map(|()| random.random_ratio(9, 10).then(|| random.random_range(0..20)));
            row[0] = (row[0].is_some() || *model == Model::Primary).then(|| random.random_range(keys.clone()));
            row[1] = row[1].or((*model == Model::Primary).then_some(0));
            (row, is_keyed && random.random_bool(deletes))
        };
        Load { rows: (0..count).map(|_| row()).collect(), options }
    }
}
