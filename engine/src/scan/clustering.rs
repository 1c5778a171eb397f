//! Finds the column that a lake table's files are sorted or clustered by, so that workers can divide it by its values.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use futures::future::try_join_all;
use hydrofoil_catalog::{ColumnBounds, Datum, FileFormat, Split};
use hydrofoil_conf::Result;

use super::Scan;
use super::open_file::OpenFile;
use super::stripes::{Stripes, range_of};

const MOST_CANDIDATES: usize = 64;
/// For a table whose metadata has no bounds.
const MOST_FOOTERS: usize = 256;
/// A row group that lies in two stripes is decoded by two workers.
const LEAST_ROW_GROUPS_IN_A_STRIPE: u64 = 3;

#[derive(Debug)]
pub(super) struct Clustering {
    pub column: usize,
    /// That of the stripes that suit it.
    shift: u32,
    /// Of each split.
    pub bounds: Vec<ColumnBounds>,
}

impl Scan {
    /// Native tables have buckets instead.
    pub async fn find_clustering(&mut self) -> Result<()> {
        let splits = &self.description.splits;
        let is_columnar = |split: &Arc<Split>| matches!(split.format, FileFormat::Parquet | FileFormat::Orc(_));
        if self.tablets.is_none() && !splits.is_empty() && splits.iter().all(is_columnar) {
            self.clustering = self.clustered().await.map_err(|error| self.failure(error))?.map(Arc::new);
        }
        Ok(())
    }

    /// The position in the output of the column that it is clustered by.
    pub fn clustered_output(&self) -> Option<usize> {
        let clustering = self.clustering.as_ref()?;
        self.request.projection.iter().position(|column| *column == clustering.column)
    }

    /// Those that suit its row groups, if they give every worker about as many bytes.
    pub fn own_stripes(&self, workers: &[u64]) -> Option<Stripes> {
        const MOST_LOAD: f64 = 1.25;
        let clustering = self.clustering.as_ref()?;
        let (stripes, mut loads) = (Stripes::new(clustering.shift, workers), vec![0.0; workers.len()]);
        for (split, bounds) in self.description.splits.iter().zip(&clustering.bounds) {
            let owners = range_of(bounds).map_or(vec![0], |range| stripes.owners_between(range).collect());
            owners.iter().for_each(|owner| loads[*owner] += split.file.size as f64 / owners.len() as f64);
        }
        let most = MOST_LOAD * loads.iter().sum::<f64>() / workers.len() as f64;
        loads.iter().all(|load| *load <= most).then_some(stripes)
    }

    /// With much narrower stripes than its own, most workers would decode most of it.
    pub fn can_follow(&self, stripes: &Stripes) -> bool {
        self.clustering.as_ref().is_some_and(|clustering| clustering.shift <= stripes.shift() + 3)
    }

    async fn clustered(&self) -> Result<Option<Clustering>> {
        const FILES_AT_ONCE: usize = 16;
        let (splits, fields) = (&self.description.splits, self.description.table_schema.fields());
        let places = BTreeSet::from([0, splits.len() / 2, splits.len() - 1]);
        let sample = try_join_all(places.into_iter().map(|at| self.open(&splits[at]))).await?;
        let is_candidate = |column: &usize| {
            matches!(fields[*column].data_type(), DataType::Int32 | DataType::Int64 | DataType::Date32)
                && splits.iter().all(|split| split.constant(*column).is_none())
        };
        let mut candidates = (0..fields.len()).filter(is_candidate).take(MOST_CANDIDATES);
        let Some((column, width)) = candidates.find_map(|at| Some((at, narrow_width(&sample, &fields[at])?))) else {
            return Ok(None);
        };
        let mut bounds = Vec::from_iter(splits.iter().map(|split| split.column_bounds(column)));
        let unknown = Vec::from_iter((0..splits.len()).filter(|at| range_of(&bounds[*at]).is_none()));
        if unknown.len() > MOST_FOOTERS {
            return Ok(None);
        }
        for some in unknown.chunks(FILES_AT_ONCE) {
            let files = try_join_all(some.iter().map(|at| self.open(&splits[*at]))).await?;
            some.iter().zip(files).for_each(|(at, file)| bounds[*at] = bounds_of(&file, &fields[column]));
        }
        let shift = (width * LEAST_ROW_GROUPS_IN_A_STRIPE).next_power_of_two().trailing_zeros();
        Ok(Some(Clustering { column, shift, bounds }))
    }
}

/// How many values a row group typically spans, if those are many, and yet a small part of all.
fn narrow_width(files: &[OpenFile], field: &Field) -> Option<u64> {
    const LEAST_VALUES: u64 = 16;
    const LEAST_PARTS: u64 = 8;
    let mut ranges = Vec::new();
    for file in files.iter().filter(|file| !file.row_groups().is_empty()) {
        let last = file.row_groups().len() - 1;
        for group in BTreeSet::from([0, last / 3, 2 * last / 3, last]) {
            ranges.push(range_of(&file.bounds(group, field))?);
        }
    }
    let span = ranges.iter().map(|range| range.1).max()?.abs_diff(ranges.iter().map(|range| range.0).min()?);
    ranges.sort_by_key(|(min, max)| max.abs_diff(*min));
    let (min, max) = ranges[ranges.len() / 2];
    Some(max.abs_diff(min)).filter(|width| (LEAST_VALUES..=span / LEAST_PARTS).contains(width))
}

fn bounds_of(file: &OpenFile, field: &Field) -> ColumnBounds {
    let groups = Vec::from_iter((0..file.row_groups().len()).map(|group| file.bounds(group, field)));
    let ranges: Option<Vec<_>> = groups.iter().filter(|group| !group.only_nulls).map(range_of).collect();
    let (mins, maxes): (Vec<_>, Vec<_>) = ranges.unwrap_or_default().into_iter().unzip();
    let [min, max] = [mins.into_iter().min(), maxes.into_iter().max()].map(|it| it.map(|it| Datum::Int(it.into())));
    ColumnBounds {
        min,
        max,
        no_nulls: groups.iter().all(|group| group.no_nulls && !group.only_nulls),
        only_nulls: false,
    }
}
