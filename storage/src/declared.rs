//! What CREATE TABLE declares beyond columns and buckets. These forms are stored, so they may only gain variants and
//! optional fields.

use hydrofoil_catalog::Datum;
use hydrofoil_conf::TimeZone;
use serde::{Deserialize, Serialize};

/// What happens to rows with equal keys.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Model {
    /// All are kept.
    #[default]
    Duplicate,
    /// They merge, each column by its [`Aggregation`].
    Aggregate,
    /// The last replaces the others.
    Unique,
    /// As `Unique`, and no key column is NULL.
    Primary,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Aggregation {
    Sum,
    Min,
    Max,
    Replace,
    ReplaceIfNotNull,
    BitmapUnion,
    HllUnion,
}

/// What a column gets when a write leaves it out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnDefault {
    /// As written. It is read as a loaded text would be.
    Text(String),
    /// With so many digits of the second's fraction.
    CurrentTimestamp(u8),
    Uuid,
    /// The table's next number, which NULL asks for too.
    AutoIncrement,
    /// Always the value of this expression over the row's other columns. No write can give another.
    Generated {
        expression: String,
        time_zone: TimeZone,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BitmapIndex {
    pub name: String,
    /// The column's id.
    pub column: i32,
    pub comment: Option<String>,
}

/// How a row finds its partition. Columns go by id.
///
/// A declared partition, of a range or a list, has one value: its id. That is never reused, so rows that were staged
/// for a dropped partition cannot appear in a later one of the same name.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Partitioning {
    /// One partition without values. A view has this too, as its definition computes its partitions.
    #[default]
    None,
    /// The partitions are in order, and do not overlap.
    Range {
        columns: Vec<i32>,
        partitions: Vec<DeclaredPartition>,
    },
    List {
        columns: Vec<i32>,
        partitions: Vec<DeclaredPartition>,
    },
    /// A partition has the values of these, and exists while it has rows.
    Expressions(Vec<PartitionExpression>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DeclaredPartition {
    pub id: i64,
    pub name: String,
    pub holds: Holds,
}

/// Tuples of the partition columns' values. They compare column by column, NULL first.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holds {
    /// From `lower` to before `upper`, which is `None` for MAXVALUE. A tuple that is cut short comes before all that
    /// start with it, so an empty `lower` is no bound.
    Range {
        lower: Vec<Datum>,
        upper: Option<Vec<Datum>>,
    },
    List(Vec<Vec<Datum>>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PartitionExpression {
    pub column: i32,
    /// Without one, the value is the column's. With one, it is the start of the period, in the column's type.
    pub period: Option<Period>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Period {
    /// `year`, `quarter`, `month`, `week`, `day`, `hour`, `minute` or `second`.
    pub unit: String,
    /// The units in a `time_slice`; `None` for `date_trunc`.
    pub count: Option<u32>,
}

impl Model {
    pub const ALL: [Self; 4] = [Self::Duplicate, Self::Aggregate, Self::Unique, Self::Primary];

    /// The word before `KEY`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Duplicate => "DUPLICATE",
            Self::Aggregate => "AGGREGATE",
            Self::Unique => "UNIQUE",
            Self::Primary => "PRIMARY",
        }
    }
}

impl Aggregation {
    pub const ALL: [Self; 7] =
        [Self::Sum, Self::Min, Self::Max, Self::Replace, Self::ReplaceIfNotNull, Self::BitmapUnion, Self::HllUnion];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "SUM",
            Self::Min => "MIN",
            Self::Max => "MAX",
            Self::Replace => "REPLACE",
            Self::ReplaceIfNotNull => "REPLACE_IF_NOT_NULL",
            Self::BitmapUnion => "BITMAP_UNION",
            Self::HllUnion => "HLL_UNION",
        }
    }
}

impl Partitioning {
    pub fn columns(&self) -> Vec<i32> {
        match self {
            Self::None => Vec::new(),
            Self::Range { columns, .. } | Self::List { columns, .. } => columns.clone(),
            Self::Expressions(expressions) => expressions.iter().map(|expression| expression.column).collect(),
        }
    }

    /// `None` unless it is by range or list.
    pub fn declared(&self) -> Option<&[DeclaredPartition]> {
        match self {
            Self::Range { partitions, .. } | Self::List { partitions, .. } => Some(partitions),
            Self::None | Self::Expressions(_) => None,
        }
    }

    pub fn declared_with(&self, values: &[Datum]) -> Option<&DeclaredPartition> {
        let (declared, [Datum::Int(id)]) = (self.declared()?, values) else { return None };
        // Most tables gain partitions only at their end, which keeps the ids in order.
        let guess = declared.binary_search_by_key(id, |partition| partition.id.into());
        guess
            .map(|position| &declared[position])
            .ok()
            .or_else(|| declared.iter().find(|partition| *id == partition.id.into()))
    }

    /// False for a declared partition that has been dropped.
    pub fn admits(&self, values: &[Datum]) -> bool {
        self.declared().is_none() || self.declared_with(values).is_some()
    }
}

impl DeclaredPartition {
    pub fn values(&self) -> Vec<Datum> {
        vec![Datum::Int(self.id.into())]
    }
}

impl Period {
    /// How many digits of `20240102030405` tell its partitions apart.
    pub(crate) fn name_digits(&self) -> usize {
        match self.unit.as_str() {
            "year" => 4,
            "quarter" | "month" => 6,
            "week" | "day" => 8,
            "hour" => 10,
            "minute" => 12,
            _ => 14,
        }
    }
}

/// As DESC shows it.
impl std::fmt::Display for ColumnDefault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::CurrentTimestamp(0) => f.write_str("CURRENT_TIMESTAMP"),
            Self::CurrentTimestamp(digits) => write!(f, "CURRENT_TIMESTAMP({digits})"),
            Self::Uuid => f.write_str("uuid()"),
            Self::AutoIncrement => f.write_str("AUTO_INCREMENT"),
            Self::Generated { expression, .. } => write!(f, "AS {expression}"),
        }
    }
}
