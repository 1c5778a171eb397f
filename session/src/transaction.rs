//! BEGIN, COMMIT and ROLLBACK. Drivers send them unasked, so they are accepted, but every statement commits by itself.

use hydrofoil_conf::{Error, Result};
use hydrofoil_sql::TransactionControl;

use crate::Session;

/// What the client takes to be its transaction.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct ClientTransaction {
    is_begun: bool,
    pub is_read_only: bool,
    writes: usize,
}

impl Session {
    pub(crate) fn control_transaction(&mut self, control: TransactionControl) -> Result<()> {
        let writes = if self.is_in_transaction() { self.transaction.writes } else { 0 };
        self.transaction = match control {
            TransactionControl::Begin { is_read_only } => ClientTransaction { is_begun: true, is_read_only, writes: 0 },
            _ => ClientTransaction::default(),
        };
        if control == TransactionControl::Rollback && writes > 0 {
            let statements = if writes == 1 { "statement".to_owned() } else { format!("{writes} statements") };
            return Err(Error::unsupported(format!(
                "ROLLBACK undid nothing: each statement commits by itself, so the rows of the last {statements} that wrote \
                 are stored; change them back with UPDATE or DELETE"
            )));
        }
        Ok(())
    }

    pub(crate) fn note_write(&mut self) {
        self.transaction.writes = if self.is_in_transaction() { self.transaction.writes + 1 } else { 0 };
    }

    fn is_in_transaction(&self) -> bool {
        self.transaction.is_begun || !self.variables.flag("autocommit")
    }
}
