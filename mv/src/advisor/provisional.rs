//! Views that the advisor has built and may yet give up.

use std::sync::Arc;

use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_storage::Transaction;

use super::{Proposal, declared};
use crate::{Database, MaterializedView, Object, RefreshRequest, Views};

/// Views, and perhaps their database, that go unless they are kept: also if the statement is cancelled.
pub(super) struct Provisional {
    views: Arc<Views>,
    ids: Vec<u64>,
    database: Option<String>,
}

impl Views {
    pub(crate) async fn discard_provisional_views(&self) -> Result<()> {
        let views = MaterializedView::all(&self.storage.metadata().snapshot())?;
        self.discard(&Vec::from_iter(views.iter().filter(|view| view.is_provisional).map(|view| view.id)), None).await
    }
}

impl Provisional {
    pub fn new(views: &Arc<Views>) -> Self {
        Self { views: Arc::clone(views), ids: Vec::new(), database: None }
    }

    /// Runs the proposal's own statement, and gives the proposal the view's true size.
    pub async fn build(&mut self, proposal: &mut Proposal, creator: &str) -> Result<()> {
        let (views, name) = (Arc::clone(&self.views), proposal.name.clone());
        let view = declared(&name, &proposal.statement, proposal.query.clone(), creator)?;
        let snapshot = views.storage.metadata().snapshot();
        if Object::find(&snapshot, &name)?.is_some() {
            let message = format!("`{name}` already exists; use it, drop it, or write ACCELERATE other_name AS ...");
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        // In a task of its own, which undoes its work if the statement is no longer there to take it.
        let mut made = Self::new(&views);
        let creating = tokio::spawn(async move {
            let created = async {
                if Database::require(&snapshot, &name.database).is_err() {
                    made.database = Some(name.database.clone());
                    views.create_database(&name.database, true, &Default::default()).await?;
                }
                views.create(MaterializedView { is_provisional: true, ..view }, false).await?;
                made.ids.push(MaterializedView::named(&views.storage.metadata().snapshot(), &name)?.id);
                Result::<()>::Ok(())
            };
            (created.await, made)
        });
        let (created, mut made) = creating.await.map_err(Error::internal)?;
        self.ids.append(&mut made.ids);
        self.database = self.database.take().or(made.database.take());
        created?;
        // It waits for the first refresh, and then has nothing to read unless a table has changed.
        self.views.start_refresh(&proposal.name, RefreshRequest::changed()).await?.finished().await?;
        let snapshot = self.views.storage.metadata().snapshot();
        (proposal.rows, proposal.bytes) = MaterializedView::named(&snapshot, &proposal.name)?.size(&snapshot)?;
        Ok(())
    }

    pub async fn keep_if<T>(mut self, outcome: Result<T>) -> Result<T> {
        let confirm = |transaction: &mut Transaction| {
            self.ids.iter().try_for_each(|id| {
                let view = Arc::unwrap_or_clone(MaterializedView::get(&transaction.snapshot(), *id)?);
                transaction.put(&view.key(), &MaterializedView { is_provisional: false, ..view })
            })
        };
        match outcome.is_ok() {
            true => self.views.storage.metadata().update(confirm).await?,
            false => self.views.discard(&self.ids, self.database.as_deref()).await?,
        }
        (self.ids, self.database) = (Vec::new(), None);
        outcome
    }
}

impl Drop for Provisional {
    fn drop(&mut self) {
        let (views, ids, database) = (Arc::clone(&self.views), std::mem::take(&mut self.ids), self.database.take());
        if !ids.is_empty() || database.is_some() {
            self.views.runs.tasks.spawn(async move {
                _ = views.discard(&ids, database.as_deref()).await.inspect_err(|error| tracing::warn!("{error}"));
            });
        }
    }
}
