//! A credential that expires. It is renewed early, and once for all who need it at the same time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;

const LONGEST_MARGIN: Duration = Duration::from_secs(300);
/// So that a skewed clock does not cause a renewal for every request.
const SHORTEST_LIFETIME: Duration = Duration::from_secs(1);

pub struct Lease<T> {
    held: Mutex<Option<Held<T>>>,
    /// Locked during a renewal. It holds the last failure and its time.
    renewal: tokio::sync::Mutex<Option<(Error, Instant)>>,
}

struct Held<T> {
    value: Arc<T>,
    obtained: Instant,
    lifetime: Duration,
}

impl<T> Default for Lease<T> {
    fn default() -> Self {
        Self { held: Mutex::default(), renewal: tokio::sync::Mutex::default() }
    }
}

impl<T> Lease<T> {
    /// `refused` is a value that a server has just turned down. `fetch` gives a new one, and its lifetime if known.
    pub async fn get(
        &self,
        refused: Option<&Arc<T>>,
        fetch: impl Future<Output = Result<(T, Option<Duration>)>>,
    ) -> Result<Arc<T>> {
        let asked = Instant::now();
        let lasting = |share: fn(Duration) -> Duration| {
            let held = self.held.lock();
            let held = held.as_ref().filter(|held| held.obtained.elapsed() < share(held.lifetime))?;
            refused.is_none_or(|refused| !Arc::ptr_eq(refused, &held.value)).then(|| held.value.clone())
        };
        let with_margin: fn(Duration) -> Duration = |lifetime| lifetime - LONGEST_MARGIN.min(lifetime / 4);
        if let Some(value) = lasting(with_margin) {
            return Ok(value);
        }
        let mut failure = self.renewal.lock().await;
        if let Some(value) = lasting(with_margin) {
            return Ok(value);
        }
        let error = match failure.clone().filter(|(_, failed)| *failed > asked) {
            Some((error, _)) => error,
            None => match fetch.await {
                Ok((value, lifetime)) => return Ok(self.set(value, lifetime)),
                Err(error) => failure.insert((error, Instant::now())).0.clone(),
            },
        };
        lasting(|lifetime| lifetime).ok_or(error)
    }

    pub fn set(&self, value: T, lifetime: Option<Duration>) -> Arc<T> {
        let (value, lifetime) = (Arc::new(value), lifetime.unwrap_or(Duration::MAX).max(SHORTEST_LIFETIME));
        *self.held.lock() = Some(Held { value: value.clone(), obtained: Instant::now(), lifetime });
        value
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use futures::future::join_all;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    async fn issue(count: &AtomicUsize, works: bool) -> Result<(usize, Option<Duration>)> {
        tokio::time::sleep(Duration::from_millis(5)).await;
        let number = count.fetch_add(1, Relaxed) + 1;
        if works { Ok((number, Some(HOUR))) } else { Err(Error::external("down")) }
    }

    fn leave(lease: &Lease<usize>, remaining: Duration) {
        let obtained = Instant::now() - Duration::from_secs(40);
        let lifetime = Duration::from_secs(40) + remaining;
        *lease.held.lock() = Some(Held { value: Arc::new(0), obtained, lifetime });
    }

    #[tokio::test]
    async fn callers_share_one_renewal_and_one_failure() {
        let (lease, count) = (Lease::default(), AtomicUsize::new(0));
        assert!(join_all((0..8).map(|_| lease.get(None, issue(&count, false)))).await.iter().all(Result::is_err));
        let first = lease.get(None, issue(&count, true)).await.unwrap();
        assert_eq!(*first, 2);
        let renewed = join_all((0..8).map(|_| lease.get(Some(&first), issue(&count, true)))).await;
        assert!(renewed.into_iter().all(|value| *value.unwrap() == 3));
    }

    #[tokio::test]
    async fn renewal_is_early_and_its_failure_matters_only_after_expiry() {
        let (lease, count) = (Lease::default(), AtomicUsize::new(0));
        leave(&lease, Duration::from_secs(10));
        assert_eq!(*lease.get(None, issue(&count, false)).await.unwrap(), 0);
        assert_eq!(*lease.get(None, issue(&count, true)).await.unwrap(), 2);
        leave(&lease, Duration::ZERO);
        assert!(lease.get(None, issue(&count, false)).await.is_err());
    }
}
