//! `SET`: all of its assignments take effect, or none.

use datafusion::common::ScalarValue;
use futures::TryStreamExt;
use hydrofoil_cluster::Warehouse;
use hydrofoil_conf::{Error, Result};
use hydrofoil_sql::{AssignedValue, Assignment, Query, VariableScope};

use crate::Session;
use crate::connections::Running;

impl Session {
    pub(crate) async fn set(&mut self, assignments: Vec<Assignment>, running: &Running) -> Result<()> {
        let (mut variables, mut user_variables) = (self.variables.clone(), self.user_variables.clone());
        for Assignment { variable, scope, value } in assignments {
            let value = match value {
                AssignedValue::Default => ScalarValue::Null,
                AssignedValue::Word(word) => ScalarValue::Utf8View(Some(word)),
                AssignedValue::Computed(query) => self.evaluate(&query, running).await?,
            };
            match scope {
                VariableScope::User => drop(user_variables.insert(variable.to_lowercase(), value)),
                VariableScope::Session => variables.set(&variable, as_text(&value)?.as_deref())?,
                VariableScope::Global => {
                    return Err(Error::unsupported(format!(
                        "SET GLOBAL is not supported; set `{variable}` in each session"
                    )));
                }
            }
        }
        if variables.text("warehouse") != self.variables.text("warehouse") {
            Warehouse::require(&self.instance.storage.metadata().snapshot(), variables.text("warehouse"))?;
        }
        (self.variables, self.user_variables) = (variables, user_variables);
        self.settings_changed();
        Ok(())
    }

    async fn evaluate(&self, query: &Query, running: &Running) -> Result<ScalarValue> {
        let planned = self.plan_query(query, None, running).await?;
        let batches: Vec<_> = planned.plan.execute()?.try_collect().await?;
        match batches.iter().find(|batch| batch.num_rows() > 0) {
            Some(batch) => Ok(ScalarValue::try_from_array(batch.column(0), 0)?),
            None => Ok(ScalarValue::Null),
        }
    }
}

fn as_text(value: &ScalarValue) -> Result<Option<String>> {
    Ok(value.cast_to(&datafusion::arrow::datatypes::DataType::Utf8)?.try_as_str().flatten().map(str::to_owned))
}
