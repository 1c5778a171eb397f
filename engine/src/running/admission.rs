//! The queue in which large queries wait for their turn, first come first served.

use std::sync::Arc;
use std::time::Duration;

use hydrofoil_conf::{Config, Error, ErrorKind, Result};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use super::MemoryBudget;

const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct Admission {
    turns: Arc<Semaphore>,
    most_running: usize,
    /// Held by the query at the head of the queue.
    head: Mutex<()>,
    timeout: Duration,
    waiting: Arc<()>,
}

/// Counts of large queries.
#[derive(Debug, Clone, Copy, Default)]
pub struct Queue {
    pub running: usize,
    pub waiting: usize,
}

impl Admission {
    pub fn new(config: &Config) -> Self {
        Self::with_limits(config.max_running_queries.get().into(), config.queue_timeout)
    }

    /// An empty one with the same limits.
    pub fn another(&self) -> Self {
        Self::with_limits(self.most_running, self.timeout)
    }

    fn with_limits(most_running: usize, timeout: Duration) -> Self {
        let turns = Arc::new(Semaphore::new(most_running));
        Self { turns, most_running, head: Mutex::default(), timeout, waiting: Arc::default() }
    }

    pub fn queue(&self) -> Queue {
        let running = self.most_running - self.turns.available_permits();
        Queue { running, waiting: Arc::strong_count(&self.waiting) - 1 }
    }

    /// While memory is scarce, one more query would only make all of them spill.
    pub async fn admit(&self, memory: &MemoryBudget) -> Result<OwnedSemaphorePermit> {
        let waiting = async {
            let _counted = Arc::clone(&self.waiting);
            let _head = self.head.lock().await;
            let turn = Arc::clone(&self.turns).acquire_owned().await.map_err(Error::internal)?;
            while memory.is_scarce() && self.turns.available_permits() + 1 < self.most_running {
                tokio::time::sleep(MEMORY_CHECK_INTERVAL).await;
            }
            Ok(turn)
        };
        tokio::time::timeout(self.timeout, waiting).await.unwrap_or_else(|_| {
            let message = format!(
                "the query waited {:?} for others to finish; run it again later, or raise queue_timeout, \
                 max_running_queries or memory_limit in the config file",
                self.timeout
            );
            Err(Error::new(ErrorKind::ResourceLimit, message))
        })
    }
}

#[cfg(test)]
mod tests {
    use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool};
    use futures::poll;

    use super::*;

    fn queue(most_running: u16) -> (Admission, Arc<MemoryBudget>) {
        let mut config = Config { max_running_queries: most_running.try_into().unwrap(), ..Config::default() };
        config.query_memory.0 = 1000;
        (Admission::new(&config), MemoryBudget::new(&config))
    }

    #[tokio::test]
    async fn turns_go_in_order_of_arrival() {
        let (queue, memory) = queue(1);
        let first = queue.admit(&memory).await.unwrap();
        let [mut second, mut given_up, mut third] = [(); 3].map(|()| Box::pin(queue.admit(&memory)));
        for waiting in [&mut second, &mut given_up, &mut third] {
            assert!(poll!(waiting).is_pending());
        }
        drop((first, given_up));
        assert!(poll!(&mut third).is_pending());
        drop(second.await.unwrap());
        assert!(third.await.is_ok());
    }

    #[tokio::test]
    async fn scarce_memory_admits_only_one() {
        let (queue, memory) = queue(4);
        let held = MemoryConsumer::new("test").register(&(Arc::clone(&memory) as Arc<dyn MemoryPool>));
        held.grow(900);
        let _first = queue.admit(&memory).await.unwrap();
        let mut second = Box::pin(queue.admit(&memory));
        assert!(poll!(&mut second).is_pending());
        held.free();
        assert!(second.await.is_ok());
    }
}
