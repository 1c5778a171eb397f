//! The leader's care of a volume on workers. Each round lists them, deletes garbage, makes the copies that are missing,
//! and removes those that are in the wrong place. It keeps nothing that the next leader would need.
//!
//! Invariant: a copy of a file in use is removed only after the full number of others have passed their checksums.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use futures::{StreamExt, stream};
use hydrofoil_catalog::{DiskRequest, Keeper, Replicas, majority};
use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;

use super::census::{Census, Found, Wanted, wanted_files};
use super::sweep::Progress;
use super::{Volume, Volumes};

/// While nothing changes, only a disk can have failed.
const IDLE_INTERVAL: Duration = Duration::from_secs(10);
/// Looking takes at most one part in so many of the time.
const RESTS_PER_LOOK: u32 = 5;
/// After this long a round starts no further copy, since the workers may have changed.
const LONGEST_ROUND: Duration = Duration::from_secs(10);
/// For workers to join a leader that has just started.
const LONGEST_START: Duration = Duration::from_secs(60);
const COPIES_AT_ONCE: usize = 4;

#[derive(Default)]
pub(super) struct Upkeep {
    first_round: Option<Instant>,
    /// By id, with since when each has not answered.
    known: HashMap<u64, (Keeper, Option<Instant>)>,
    rests_until: Option<Instant>,
    /// When a round found nothing to do, and the ids of the workers then.
    idle: Option<(Instant, Vec<u64>)>,
}

/// The ids of the workers that copies belong on.
struct Ring {
    present: Vec<u64>,
    /// With those that are expected back.
    all: Vec<u64>,
    /// False while workers that this leader has never seen may be about to join.
    is_known: bool,
}

#[derive(Debug, PartialEq)]
enum Step {
    /// While the file has too few copies, a spare stands in for a target that fails.
    Copy {
        targets: Vec<u64>,
        spares: Vec<u64>,
    },
    Trim {
        kept: Vec<u64>,
        surplus: Vec<u64>,
    },
}

impl Volumes {
    pub(super) async fn tend(&self, volume: &Volume, replicas: &Replicas, progress: &mut Progress) -> Result<()> {
        // Without a cluster port there is nobody to ask.
        let Ok(keepers) = replicas.keepers() else { return Ok(()) };
        let alive = Vec::from_iter(keepers.iter().filter(|keeper| keeper.is_alive).map(|keeper| keeper.id));
        let (moment, upkeep) = (self.collector.moment(&self.metadata), &mut progress.upkeep);
        let is_idle = upkeep.idle.as_ref().is_some_and(|(at, then)| at.elapsed() < IDLE_INTERVAL && *then == alive);
        if is_idle && progress.clean_at == Some(moment) || upkeep.rests_until.is_some_and(|end| Instant::now() < end) {
            return Ok(());
        }

        // First, so that each of these files was written before the workers are asked.
        let began = Instant::now();
        let wanted =
            tokio::task::block_in_place(|| wanted_files(&self.metadata.snapshot(), volume.record.id, replicas))?;
        let (planning, (census, listing)) = (began.elapsed(), Census::take(replicas).await?);
        let rests_until = Instant::now() + (planning + listing) * RESTS_PER_LOOK;

        let unnamed = census.found.keys().filter(|path| !wanted.contains_key(*path) && self.owns(volume, path));
        let garbage = self.garbage_among(unnamed.cloned().collect(), progress).await?;
        delete(replicas, &census, &garbage.paths).await;
        progress.clean_at = garbage.is_all.then_some(moment);

        let upkeep = &mut progress.upkeep;
        let ring = upkeep.ring(replicas, &census);
        let steps = Vec::from_iter(wanted.iter().filter_map(|(path, wanted)| {
            let found = census.found.get(path)?;
            Some((path.as_str(), found, ring.step(wanted, found)?))
        }));
        upkeep.rests_until = Some(rests_until);
        let is_settled = steps.is_empty() && ring.is_known && ring.all.len() == ring.present.len();
        upkeep.idle = is_settled.then(|| (Instant::now(), alive));
        // After the census, so that a leader which was paused trims by no number that its successor has changed.
        if !steps.is_empty() && self.metadata.oldest_read_by_others().await?.is_none() {
            return Ok(());
        }
        if let Some(failure) = take_steps(replicas, &census, steps).await {
            tracing::warn!("cannot repair storage volume `{}` yet: {failure}", volume.record.name);
        }
        Ok(())
    }
}

impl Upkeep {
    fn ring(&mut self, replicas: &Replicas, census: &Census) -> Ring {
        let (settings, present) = (&replicas.settings, census.takers(replicas));
        // One that comes back with an empty disk has another id, so there is nothing to wait for.
        self.known.retain(|_, (known, _)| census.keepers.values().all(|(keeper, _)| keeper.url != known.url));
        self.known.retain(|_, (_, since)| since.get_or_insert_with(Instant::now).elapsed() < settings.repair_delay);
        self.known.extend(census.keepers.iter().map(|(id, (keeper, _))| (*id, (keeper.clone(), None))));
        let all =
            self.known.values().filter(|(keeper, _)| settings.takes(keeper)).map(|(keeper, _)| keeper.id).collect();
        let age = self.first_round.get_or_insert_with(Instant::now).elapsed();
        Ring { present, all, is_known: age >= settings.repair_delay.min(LONGEST_START) }
    }
}

impl Ring {
    fn step(&self, &Wanted { spot, copies, .. }: &Wanted, found: &Found) -> Option<Step> {
        found.sound.first()?;
        let lacks = |id: &u64| self.present.contains(id) && !found.sound.contains(id);
        let best = Vec::from_iter(spot.ranked(&self.all).into_iter().take(copies));
        let mut targets = Vec::from_iter(best.iter().copied().filter(|id| self.is_known && lacks(id)));
        // Less than a majority waits for nobody.
        let short = majority(copies).saturating_sub(found.sound.len() + targets.len());
        if short > 0 {
            let others = spot.ranked(&self.present).into_iter().filter(|id| lacks(id) && !targets.contains(id));
            targets.extend(Vec::from_iter(others.take(short)));
        }
        if !targets.is_empty() {
            let spares = spot.ranked(&self.present).into_iter().filter(|id| lacks(id) && !targets.contains(id));
            let spares = spares.filter(|_| found.sound.len() < copies).collect();
            return Some(Step::Copy { targets, spares });
        }
        let surplus = Vec::from_iter(found.all().filter(|id| !best.contains(id)));
        let is_complete = best.len() == copies && best.iter().all(|id| found.sound.contains(id));
        (self.is_known && is_complete && !surplus.is_empty()).then_some(Step::Trim { kept: best, surplus })
    }
}

/// What fails is listed again in the next round.
async fn delete(replicas: &Replicas, census: &Census, garbage: &[String]) {
    let mut by_worker = BTreeMap::<u64, Vec<String>>::new();
    for path in garbage {
        census.found[path].all().for_each(|id| by_worker.entry(id).or_default().push(path.clone()));
    }
    let delete = |(id, paths)| replicas.ask(&census.keepers[&id].0, DiskRequest::Delete { paths });
    for error in join_all(by_worker.into_iter().map(delete)).await.into_iter().filter_map(Result::err) {
        tracing::warn!("cannot collect old files: {error}");
    }
}

/// The files with the fewest copies go first. Gives the last failure.
async fn take_steps(replicas: &Replicas, census: &Census, mut steps: Vec<(&str, &Found, Step)>) -> Option<Error> {
    steps.sort_by_key(|(_, found, _)| found.sound.len());
    let (began, failed) = (Instant::now(), &Mutex::default());
    let mut pending = Vec::new();
    for (path, found, step) in steps {
        pending.push(async move {
            if began.elapsed() < LONGEST_ROUND {
                take_step(replicas, census, (path, found, step), failed).await
            } else {
                Ok(())
            }
        });
    }
    let mut outcomes = stream::iter(pending).buffer_unordered(COPIES_AT_ONCE);
    let mut failure = None;
    while let Some(outcome) = outcomes.next().await {
        failure = outcome.err().or(failure);
    }
    failure
}

/// `failed` has the workers that could not take a copy in this round, as when their disks are full.
async fn take_step(
    replicas: &Replicas,
    census: &Census,
    (path, found, step): (&str, &Found, Step),
    failed: &Mutex<HashMap<u64, Error>>,
) -> Result<()> {
    let (keeper, path) = (|id: u64| &census.keepers[&id].0, || path.to_owned());
    match step {
        Step::Copy { targets, spares } => {
            let copy = |target: u64| async move {
                failed.lock().get(&target).cloned().map_or(Ok(()), Err)?;
                let mut outcome = Ok(());
                for &source in &found.sound {
                    let fetch = DiskRequest::Fetch { path: path(), from: keeper(source).clone() };
                    outcome = replicas.ask(keeper(target), fetch).await.map(drop);
                    if outcome.is_ok() {
                        break;
                    }
                }
                outcome.inspect_err(|error| _ = failed.lock().insert(target, error.clone()))
            };
            let outcomes = join_all(targets.into_iter().map(copy)).await;
            if outcomes.iter().all(Result::is_err) {
                for spare in spares {
                    if copy(spare).await.is_ok() {
                        break;
                    }
                }
            }
            outcomes.into_iter().collect()
        }
        Step::Trim { kept, surplus } => {
            let verify = |id| replicas.ask(keeper(id), DiskRequest::Verify { path: path() });
            try_join_all(kept.into_iter().map(verify)).await?;
            let trim = |id| replicas.ask(keeper(id), DiskRequest::Trim { path: path(), listed: census.keepers[&id].1 });
            try_join_all(surplus.into_iter().map(trim)).await.map(drop)
        }
    }
}

#[cfg(test)]
mod tests {
    use hydrofoil_catalog::Spot;

    use super::*;

    /// Workers go by their rank for the file, from 0.
    fn step(present: &[usize], away: &[usize], sound: &[usize]) -> Option<(&'static str, Vec<usize>)> {
        let (spot, ranked) = (Spot(7), Spot(7).ranked(&[1, 2, 3, 4, 5]));
        let ids = |ranks: &[usize]| Vec::from_iter(ranks.iter().map(|rank| ranked[*rank]));
        let ranks = |ids: Vec<u64>| ids.iter().map(|id| ranked.iter().position(|own| own == id).unwrap()).collect();
        let ring = Ring { present: ids(present), all: ids(&[present, away].concat()), is_known: true };
        let found = Found { sound: ids(sound), damaged: Vec::new() };
        ring.step(&Wanted { table: 1, spot, copies: 3 }, &found).map(|step| match step {
            Step::Copy { targets, .. } => ("copy", ranks(targets)),
            Step::Trim { surplus, .. } => ("trim", ranks(surplus)),
        })
    }

    #[test]
    fn a_copy_goes_only_once_all_the_others_are_in_place() {
        assert_eq!(step(&[0, 1, 2, 3], &[], &[1, 2, 3]), Some(("copy", vec![0])));
        assert_eq!(step(&[0, 1, 2, 3], &[], &[0, 1, 2, 3]), Some(("trim", vec![3])));
        assert_eq!(step(&[1, 2, 3, 4], &[0], &[1, 2, 3, 4]), None);
        // Worker 4 is decommissioned, and nobody can take its place.
        assert_eq!(step(&[0, 1], &[], &[0, 1, 4]), None);
    }

    #[test]
    fn a_worker_that_is_away_is_waited_for_while_a_majority_is_left() {
        assert_eq!(step(&[1, 2, 3, 4], &[0], &[1, 2]), None);
        assert_eq!(step(&[1, 2, 3, 4], &[], &[1, 2]), Some(("copy", vec![3])));
        assert_eq!(step(&[2, 3, 4], &[0, 1], &[2]), Some(("copy", vec![3])));
    }
}
