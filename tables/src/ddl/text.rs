//! A definition written back as the statement that makes it.

use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Result, quote_identifier, quote_string};
use hydrofoil_functions::text::write_value;
use hydrofoil_mv::MaterializedView;
use hydrofoil_sql::RollupClause;
use hydrofoil_storage::{
    Column, ColumnDefault, DeclaredPartition, Holds, PartitionExpression, Partitioning, Period, Snapshot,
};

use super::check::columns;
use super::options::BLOOM_FILTER_COLUMNS;
use crate::Table;

impl Table {
    pub fn create_statement(&self, snapshot: &Snapshot) -> Result<String> {
        let table = &self.definition;
        let rollups = Vec::from_iter(MaterializedView::rollup_clauses(snapshot, table)?.iter().map(rollup));
        let indexes = table.bitmap_indexes.iter().map(|index| {
            let (name, column) = (quote_identifier(&index.name), self.quoted_names(&[index.column]));
            format!("  INDEX {name} ({column}) USING BITMAP{}", comment(&index.comment))
        });
        let entries: Vec<_> = table.columns.iter().map(column).chain(indexes).collect();
        let kind = if self.name.is_hidden() { "TEMPORARY TABLE" } else { "TABLE" };
        let head =
            format!("CREATE {kind} {} (\n{}\n) ENGINE=OLAP", quote_identifier(self.name.shown()), entries.join(",\n"));
        let distribution = match table.distribution.hash_key.as_slice() {
            [] => "RANDOM".to_owned(),
            key => format!("HASH({})", self.quoted_names(key)),
        };
        let buckets = table.declared_buckets.map(|buckets| format!(" BUCKETS {buckets}")).unwrap_or_default();
        let properties = self.properties().into_iter();
        let properties: Vec<_> =
            properties.map(|(key, value)| format!("{} = {}", quote_string(&key), quote_string(&value))).collect();
        let lines = [
            Some(head),
            (!table.key.is_empty()).then(|| format!("{} KEY({})", table.model.name(), self.quoted_names(&table.key))),
            table.comment.as_ref().map(|text| format!("COMMENT {}", quote_string(text))),
            self.partition_clause(),
            Some(format!("DISTRIBUTED BY {distribution}{buckets}")),
            (!rollups.is_empty()).then(|| format!("ROLLUP ({})", rollups.join(",\n"))),
            (table.sort_key != table.key).then(|| format!("ORDER BY({})", self.quoted_names(&table.sort_key))),
            (!properties.is_empty()).then(|| format!("PROPERTIES (\n{}\n)", properties.join(",\n"))),
        ];
        Ok(lines.into_iter().flatten().collect::<Vec<_>>().join("\n"))
    }

    /// As they would be written.
    pub fn properties(&self) -> hydrofoil_conf::Properties {
        let spelt = |name: &str| match name.contains([',', '`']) || name.trim() != name {
            true => quote_identifier(name),
            false => name.to_owned(),
        };
        let names: Vec<_> = self.names(&self.definition.bloom_filter_columns).into_iter().map(spelt).collect();
        let mut properties = self.definition.properties.clone();
        properties.extend((!names.is_empty()).then(|| (BLOOM_FILTER_COLUMNS.to_owned(), names.join(", "))));
        properties
    }

    /// Of the columns with these ids.
    pub fn names(&self, ids: &[i32]) -> Vec<&str> {
        columns(&self.definition, ids).map(|column| column.name.as_str()).collect()
    }

    pub fn quoted_names(&self, ids: &[i32]) -> String {
        self.names(ids).into_iter().map(quote_identifier).collect::<Vec<_>>().join(", ")
    }

    fn partition_clause(&self) -> Option<String> {
        let (kind, ids, partitions) = match &self.definition.partitioning {
            Partitioning::None => return None,
            Partitioning::Range { columns, partitions } => ("RANGE", columns, partitions),
            Partitioning::List { columns, partitions } => ("LIST", columns, partitions),
            Partitioning::Expressions(expressions) if expressions.iter().all(|term| term.period.is_none()) => {
                return Some(format!("PARTITION BY ({})", self.partition_terms()));
            }
            Partitioning::Expressions(_) => return Some(format!("PARTITION BY {}", self.partition_terms())),
        };
        let partition = |partition: &DeclaredPartition| {
            format!("PARTITION {} VALUES {}", quote_identifier(&partition.name), self.holds_text(&partition.holds))
        };
        let partitions: Vec<_> = partitions.iter().map(partition).collect();
        Some(format!("PARTITION BY {kind}({})\n({})", self.quoted_names(ids), partitions.join(",\n")))
    }

    pub fn partition_terms(&self) -> String {
        match &self.definition.partitioning {
            Partitioning::Expressions(terms) => Vec::from_iter(terms.iter().map(|term| self.term(term))).join(", "),
            other => self.quoted_names(&other.columns()),
        }
    }

    /// What the partition with these values holds, as it would follow VALUES.
    pub fn partition_text(&self, values: &[Datum]) -> String {
        match self.definition.partitioning.declared_with(values) {
            Some(declared) => self.holds_text(&declared.holds),
            None if values.is_empty() => String::new(),
            None => self.holds_text(&Holds::List(vec![values.to_vec()])),
        }
    }

    fn term(&self, expression: &PartitionExpression) -> String {
        let column = self.quoted_names(&[expression.column]);
        match &expression.period {
            None => column,
            Some(Period { unit, count: None }) => format!("date_trunc('{unit}', {column})"),
            Some(Period { unit, count: Some(count) }) => format!("time_slice({column}, INTERVAL {count} {unit})"),
        }
    }

    /// What follows VALUES.
    fn holds_text(&self, holds: &Holds) -> String {
        let ids = self.definition.partitioning.columns();
        let tuple = |values: &[Datum]| {
            let values: Vec<_> = values.iter().zip(columns(&self.definition, &ids)).map(literal).collect();
            values.join(", ")
        };
        match holds {
            Holds::Range { lower, upper } => {
                let upper = upper.as_deref().map_or("MAXVALUE".to_owned(), tuple);
                if lower.is_empty() {
                    format!("LESS THAN ({upper})")
                } else {
                    format!("[({}), ({upper}))", tuple(lower))
                }
            }
            Holds::List(tuples) => {
                let entry =
                    |values: &Vec<Datum>| if ids.len() == 1 { tuple(values) } else { format!("({})", tuple(values)) };
                format!("IN ({})", tuples.iter().map(entry).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

fn literal((value, column): (&Datum, &Column)) -> String {
    let array = value.to_scalar(&column.column_type.to_arrow()).and_then(|scalar| scalar.to_array().ok());
    let Some(array) = array.filter(|_| *value != Datum::Null) else { return "NULL".to_owned() };
    let mut text = Vec::new();
    write_value(&array, 0, &mut text);
    quote_string(&String::from_utf8_lossy(&text))
}

fn column(column: &Column) -> String {
    let aggregation = column.aggregation.map(|aggregation| format!(" {}", aggregation.name())).unwrap_or_default();
    let default = match &column.default {
        None => String::new(),
        Some(ColumnDefault::Text(text)) => format!(" DEFAULT {}", quote_string(text)),
        Some(ColumnDefault::Uuid) => " DEFAULT (uuid())".to_owned(),
        Some(clause) if column.is_computed() => format!(" {clause}"),
        Some(computed) => format!(" DEFAULT {computed}"),
    };
    let (name, nulls) = (quote_identifier(&column.name), if column.is_not_null { "NOT NULL" } else { "NULL" });
    format!("  {name} {}{aggregation} {nulls}{default}{}", column.column_type, comment(&column.comment))
}

fn rollup(clause: &RollupClause) -> String {
    let list = |names: &[String]| Vec::from_iter(names.iter().map(|name| quote_identifier(name))).join(", ");
    let key = (!clause.sort_key.is_empty()).then(|| format!(" DUPLICATE KEY({})", list(&clause.sort_key)));
    format!("{} ({}){}", quote_identifier(&clause.name), list(&clause.columns), key.unwrap_or_default())
}

fn comment(text: &Option<String>) -> String {
    text.as_ref().map(|text| format!(" COMMENT {}", quote_string(text))).unwrap_or_default()
}
