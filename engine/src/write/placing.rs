//! Finds the tablet of each row, and numbers the tablets as they are first seen.

use datafusion::arrow::array::ArrayRef;
use foldhash::HashMap;
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_storage::{KeyColumns, NativeTable, bucket_of};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tablet {
    pub partition: Vec<Datum>,
    pub bucket: u32,
}

pub struct Placement {
    /// How many columns the rows have. Their partition values come after those.
    pub columns: usize,
    pub hash_key: Vec<usize>,
    pub buckets: u32,
    /// Of rows without a hash key. Each run takes the next.
    pub first_bucket: u32,
    pub most_partitions: usize,
}

pub(super) struct Placer {
    pub placement: Placement,
    /// By number.
    pub tablets: Vec<Tablet>,
    /// Their numbers, by key bytes.
    partitions: HashMap<Vec<u8>, u32>,
    partition_values: Vec<Vec<Datum>>,
    numbers: HashMap<(u32, u32), u32>,
}

impl Placement {
    pub fn of(table: &NativeTable) -> Self {
        let (hash_key, buckets) = (table.positions(&table.distribution.hash_key), table.distribution.buckets);
        Self { columns: table.columns.len(), hash_key, buckets, first_bucket: 0, most_partitions: usize::MAX }
    }

    pub fn require_room(&self, partitions: usize) -> Result<()> {
        match self.most_partitions {
            most if partitions > most => Err(Error::new(
                ErrorKind::ResourceLimit,
                format!("the rows are of over {most} partitions; write fewer at once, or partition by a longer period"),
            )),
            _ => Ok(()),
        }
    }
}

impl Placer {
    pub fn new(placement: Placement) -> Self {
        let (tablets, partitions, partition_values, numbers) = Default::default();
        Self { placement, tablets, partitions, partition_values, numbers }
    }

    /// The number of each row's tablet.
    pub fn place(&mut self, columns: &[ArrayRef]) -> Result<Vec<u32>> {
        let mut placed = self.partitions_of(&columns[self.placement.columns..], columns[0].len())?;
        let Placement { ref hash_key, buckets, first_bucket, .. } = self.placement;
        let is_hashed = !hash_key.is_empty() && buckets > 1;
        let (hashed, mut key) = (KeyColumns::new(hash_key.iter().map(|&column| &columns[column]))?, Vec::new());
        for (row, placed) in placed.iter_mut().enumerate() {
            let bucket = if is_hashed {
                hashed.key_bytes(row, &mut key);
                bucket_of(&key, buckets)
            } else {
                first_bucket % buckets
            };
            *placed = *self.numbers.entry((*placed, bucket)).or_insert_with(|| {
                self.tablets.push(Tablet { partition: self.partition_values[*placed as usize].clone(), bucket });
                self.tablets.len() as u32 - 1
            });
        }
        Ok(placed)
    }

    fn partitions_of(&mut self, values: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let (columns, mut key) = (KeyColumns::new(values)?, Vec::new());
        let mut partition_of = |row| {
            columns.key_bytes(row, &mut key);
            if let Some(number) = self.partitions.get(&key) {
                return Ok(*number);
            }
            let number = self.partition_values.len();
            self.placement.require_room(number + 1)?;
            let values: Option<_> = values.iter().map(|column| Datum::from_array(column, row)).collect();
            self.partition_values
                .push(values.ok_or_else(|| Error::internal("a partition has a type without key bytes"))?);
            self.partitions.insert(key.clone(), number as u32);
            Ok(number as u32)
        };
        if values.is_empty() { Ok(vec![partition_of(0)?; rows]) } else { (0..rows).map(partition_of).collect() }
    }
}
