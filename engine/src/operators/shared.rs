//! Work that is done once for all of an operator's partitions, by whichever of them are polled.

use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, try_join_all};
use parking_lot::Mutex;

use super::budget::Resources;

type Started<T> = (Resources, Outcome<T>);
type Outcome<T> = Shared<BoxFuture<'static, Result<Arc<T>, Arc<DataFusionError>>>>;

/// It lets go of the outcome once every partition has asked for it, so that memory is freed when they end.
pub(super) struct Once<T>(Mutex<(Option<Started<T>>, usize)>);

impl<T: Send + Sync + 'static> Once<T> {
    pub fn new() -> Self {
        Self(Mutex::new((None, 0)))
    }

    /// The first partition's `resources` become those of all.
    pub fn get<F: Future<Output = Result<T>> + Send + 'static, W: FnOnce(Resources) -> F>(
        &self,
        partitions: usize,
        resources: Resources,
        work: W,
    ) -> (Resources, impl Future<Output = Result<Arc<T>>> + use<T, F, W>) {
        let (started, asked) = &mut *self.0.lock();
        let (resources, outcome) = started.take().unwrap_or_else(|| {
            let work = work(resources.clone()).map(|outcome| outcome.map(Arc::new).map_err(Arc::new));
            (resources, work.boxed().shared())
        });
        *asked += 1;
        *started = (*asked < partitions).then(|| (resources.clone(), outcome.clone()));
        (resources, outcome.map(|outcome| outcome.map_err(DataFusionError::Shared)))
    }
}

impl<T> std::fmt::Debug for Once<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Once")
    }
}

/// Each job is a task of its own, unless there is only one. Dropping the future stops them.
pub(super) async fn in_parallel<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    mut jobs: Vec<F>,
) -> Result<Vec<T>> {
    if jobs.len() == 1 {
        return Ok(vec![jobs.swap_remove(0).await?]);
    }
    let finish = |task: SpawnedTask<Result<T>>| async {
        task.join_unwind().await.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
    };
    try_join_all(jobs.into_iter().map(SpawnedTask::spawn).map(finish).collect::<Vec<_>>()).await
}
