//! How the writes with labels ended. There are too many to hold in memory, so they have a table of their own.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hydrofoil_conf::{Error, ErrorKind};

use super::sql::Value::{Flag, Number, Text};
use super::sql::{Failure, Sql, Value};

pub(super) const TABLES: [&str; 2] = [
    "CREATE TABLE IF NOT EXISTS labels (
        database TEXT NOT NULL, label TEXT NOT NULL, id BIGINT NOT NULL, is_committed BOOLEAN NOT NULL,
        ended BIGINT NOT NULL, PRIMARY KEY (database, label))",
    "CREATE INDEX IF NOT EXISTS labels_by_end ON labels (ended)",
];

const KEPT: Duration = Duration::from_secs(3 * 24 * 3600);
/// Each new label removes up to this many expired ones, so their number is bounded and no commit is slow.
const EXPIRED_PER_LABEL: i64 = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EndedWrite {
    pub id: u64,
    pub is_committed: bool,
}

pub(super) enum LabelWrite {
    Put { database: String, label: String, write: EndedWrite },
    DeleteAll { database: String },
}

pub(super) async fn find(sql: &mut Sql, database: &str, label: &str) -> sqlx::Result<Option<EndedWrite>> {
    let find = "SELECT id, is_committed FROM labels WHERE database = $1 AND label = $2 AND ended > $3";
    let found: Option<(i64, bool)> = sql.row(find, &[Text(database), Text(label), seconds_ago(KEPT)]).await?;
    Ok(found.map(|(id, is_committed)| EndedWrite { id: id as u64, is_committed }))
}

impl LabelWrite {
    pub async fn apply(&self, sql: &mut Sql) -> Result<(), Failure> {
        let (database, label, write) = match self {
            Self::Put { database, label, write } => (database, label, write),
            Self::DeleteAll { database } => {
                sql.run("DELETE FROM labels WHERE database = $1", &[Text(database)]).await?;
                return Ok(());
            }
        };
        let expire = "DELETE FROM labels WHERE (database, label) IN
            (SELECT database, label FROM labels WHERE ended <= $1 LIMIT $2)";
        sql.run(expire, &[seconds_ago(KEPT), Number(EXPIRED_PER_LABEL)]).await?;
        let put = "INSERT INTO labels VALUES ($1, $2, $3, $4, $5) ON CONFLICT (database, label)
            DO UPDATE SET id = $3, is_committed = $4, ended = $5 WHERE NOT labels.is_committed OR labels.ended <= $6
            RETURNING 1";
        let (id, is_committed, now) = (Number(write.id as i64), Flag(write.is_committed), seconds_ago(Duration::ZERO));
        if sql.row::<()>(put, &[Text(database), Text(label), id, is_committed, now, seconds_ago(KEPT)]).await?.is_none()
        {
            let message = format!("label `{label}` has already been committed in database `{database}`; use another");
            return Err(Failure::Refused(Error::new(ErrorKind::AlreadyExists, message)));
        }
        Ok(())
    }
}

/// Since 1970.
fn seconds_ago(age: Duration) -> Value<'static> {
    Number(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(age).as_secs() as i64)
}
