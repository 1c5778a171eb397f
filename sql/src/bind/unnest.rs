//! UNNEST and `json_each` in FROM. They repeat the rows before them, so no join is needed.

use arrow::datatypes::DataType;
use datafusion::common::{Column, JoinType, ScalarValue, TableReference, UnnestOptions};
use datafusion::logical_expr::{Expr, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, TableFactor};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar;
use hydrofoil_functions::types::child_type;

use super::from::{Source, alias_columns, check_table_names};
use super::names::{Block, Clause, Columns, Site};
use super::{Binder, check_height, outputs, refuse_present, unsupported};
use crate::nested;
use crate::query::name_parts;
use crate::starrocks::operators::text;
use crate::trino::Type;
use crate::typed::Typed;

pub struct Unnesting<'a> {
    name: String,
    args: &'a [FunctionArg],
    alias: Option<&'a ast::TableAlias>,
    is_numbered: bool,
}

impl<'a> Unnesting<'a> {
    pub fn of(factor: &'a TableFactor) -> Option<Self> {
        let (name, args, alias, is_numbered) = match factor {
            TableFactor::Table { name, args: Some(args), alias, with_ordinality, .. } => {
                (name, &args.args, alias, *with_ordinality)
            }
            TableFactor::Function { name, args, alias, with_ordinality, .. } => (name, args, alias, *with_ordinality),
            _ => return None,
        };
        let name = name_parts(name).join(".").to_lowercase();
        (name == "unnest" || name == "json_each").then_some(Self { name, args, alias: alias.as_ref(), is_numbered })
    }
}

impl Binder<'_> {
    pub(super) fn join_unnest(
        &self,
        left: Source,
        call: &Unnesting,
        (join_type, constraint): (JoinType, &ast::JoinConstraint),
        block: Block,
    ) -> Result<Source> {
        let (plan, columns) = self.unnest(left, call, join_type == JoinType::Left, block)?;
        let test = match constraint {
            ast::JoinConstraint::None => None,
            ast::JoinConstraint::On(test) => Some(self.filter(test, &Site::new(block, &columns, Clause::On))?),
            _ => return Err(unsupported("USING or NATURAL with UNNEST")),
        };
        match (join_type, test.filter(|test| test.as_literal() != Some(&ScalarValue::from(true)))) {
            (JoinType::Inner | JoinType::Left, None) => Ok((plan, columns)),
            (JoinType::Inner, Some(test)) => Ok((LogicalPlanBuilder::from(plan).filter(test)?.build()?, columns)),
            _ => Err(unsupported("an outer join with UNNEST, other than LEFT JOIN ... ON true,")),
        }
    }

    /// With `is_outer`, a row that has no items is kept once.
    pub(super) fn unnest(
        &self,
        (plan, mut left): Source,
        call: &Unnesting,
        is_outer: bool,
        block: Block,
    ) -> Result<Source> {
        self.shared.count_query()?;
        let arrays = self.arrays(call, &Site::new(block, &left, Clause::On))?;
        let declared = Type::row(arrays.iter().map(|array| array.sql_type().item()).chain([Type::Bigint]));
        let rows = Typed::call(scalar::numbered_rows(), [vec![Typed::literal(i64::from(is_outer))], arrays].concat())?;

        let table = call.alias.map_or(&call.name, |alias| &alias.name.value);
        let qualifier = self.shared.qualifiers.borrow_mut().fresh(table);
        let row = Column::new_unqualified(format!("__{qualifier}_row"));
        let mut values =
            nested::fields(&Typed::new(row.clone().into(), child_type(&rows.data_type, 0)).declared_as(declared))?;
        let number = values.pop().filter(|_| call.is_numbered);
        let spread = |value: Typed| match (self.trino(), value.sql_type()) {
            (Some(_), Type::Row(_)) => nested::fields(&value),
            _ => Ok(vec![value]),
        };
        let values: Vec<_> =
            values.into_iter().map(spread).collect::<Result<Vec<_>>>()?.into_iter().flatten().chain(number).collect();

        let kept: Vec<_> = outputs(&plan).map(|column| column.expr).collect();
        let column = |position: usize| Column::new(Some(TableReference::bare(&*qualifier)), format!("item_{position}"));
        let items = values.iter().enumerate().map(|(position, value)| {
            value.expr.clone().alias_qualified(column(position).relation, column(position).name)
        });
        let plan = LogicalPlanBuilder::from(plan)
            .project(kept.iter().cloned().chain([rows.expr.alias(&row.name)]))?
            .unnest_column_with_options(row, UnnestOptions::new().with_preserve_nulls(false))?
            .project(kept.into_iter().chain(items))?
            .build()?;
        let names = self.unnested_names(call, values.len())?;
        let values = values
            .into_iter()
            .enumerate()
            .map(|(position, value)| Typed { expr: Expr::Column(column(position)), ..value });
        let is_named = call.alias.is_some() || self.trino().is_none();
        let right = Columns::new(&std::slice::from_ref(table)[..usize::from(is_named)], names.into_iter().zip(values));
        check_table_names(&left, &right)?;
        left.0.extend(right.0);
        check_height(&plan).map(|()| (plan, left))
    }

    fn arrays(&self, call: &Unnesting, site: &Site) -> Result<Vec<Typed>> {
        let is_json = call.name == "json_each";
        refuse_present(&[(
            "this table function",
            call.args.is_empty() || is_json && (self.trino().is_some() || call.args.len() > 1),
        )])?;
        let mut arrays = Vec::new();
        for arg in call.args {
            let FunctionArg::Unnamed(FunctionArgExpr::Expr(arg)) = arg else {
                return Err(unsupported("this argument"));
            };
            let value = self.expr(arg, site)?;
            match (&value.data_type, is_json) {
                (_, true) => {
                    let object = Typed::call(scalar::parse_json(), vec![text(value)])?;
                    arrays.push(Typed::call(scalar::json_member_names(), vec![object.clone()])?);
                    arrays.push(
                        Typed::call(scalar::json_member_values(), vec![object])?.declared_as(Type::array(Type::Json)),
                    );
                }
                (DataType::List(_), _) => arrays.push(value),
                (DataType::Map(..), _) if self.trino().is_some() => {
                    arrays.push(self.scalar_function("map_keys", vec![value.clone()])?);
                    arrays.push(self.scalar_function("map_values", vec![value])?);
                }
                _ => return Err(Error::invalid(format!("UNNEST takes arrays, not {}", value.sql_type()))),
            }
        }
        Ok(arrays)
    }

    fn unnested_names(&self, call: &Unnesting, count: usize) -> Result<Vec<String>> {
        let own = |position: usize| match (self.trino(), call.name.as_str()) {
            (Some(_), _) => format!("_col{position}"),
            (_, "json_each") => ["key", "value", "ordinality"][position].to_owned(),
            _ => "unnest".to_owned(),
        };
        match call.alias.map(alias_columns).unwrap_or_default() {
            names if names.is_empty() => Ok((0..count).map(own).collect()),
            names if names.len() == count => Ok(names),
            names => Err(Error::invalid(format!("{} gives {count} columns, but has {} names", call.name, names.len()))),
        }
    }
}
