//! The work behind each metric of `farspan bench`. Every result is checked.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use farspan::{AtomicArray, Block, DistArray, Locale, Op, Result, SharedArray, Team};
use serde::{Deserialize, Serialize};

use super::bench::{median, sample, sample_together, verify};

/// Unordered operations between fences.
const WINDOW: usize = 1024;
/// Indices in one step of the aggregated metrics.
const CHUNK: usize = 1 << 16;
/// The words in 1 MiB.
const BLOCK: usize = 1 << 17;
/// The slots that get half of a skewed stream.
const HOT_SLOTS: u64 = 4096;
const COMPUTE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Workload {
    /// The words in each locale's table.
    pub slots: usize,
    pub skewed: bool,
}

/// The target of the metrics that involve two locales: the last, which is the farthest.
pub(super) fn partner() -> Locale {
    farspan::locale(farspan::locales().len() - 1)
}

fn mix(x: u64) -> u64 {
    let x = (x + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let x = (x ^ x >> 32).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    x ^ x >> 32
}

fn value_of(slot: usize) -> u64 {
    3 * slot as u64 + 1
}

fn compute(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

fn count(wrong: impl Iterator<Item = bool>) -> u64 {
    wrong.map(u64::from).sum()
}

/// A remote call in one of its two forms.
type Call = fn(Locale, u64, fn(u64) -> u64) -> Op<u64>;

fn round_trip(call: Call) -> Result<f64> {
    let run = |done, count| {
        let (start, mut wrong) = (Instant::now(), 0);
        for value in done..done + count {
            wrong += u64::from(call(partner(), value, |value| value + 1).wait()? != value + 1);
        }
        verify("a call", wrong).map(|()| start.elapsed().as_secs_f64())
    };
    Ok(sample(1, run)?.0)
}

fn fan_in(team: &Team, call: Call) -> Result<f64> {
    static TOTAL: AtomicU64 = AtomicU64::new(0);
    TOTAL.store(0, Relaxed);
    let (seconds, done) = sample_together(team, 256, |_, count| {
        if team.rank() > 0 || team.size() == 1 {
            farspan::finish(|| {
                (0..count).for_each(|_| {
                    drop(call(team.locale(0), 1, |one| TOTAL.fetch_add(one, Relaxed)))
                });
                Ok(())
            })?;
        }
        team.barrier()
    })?;
    let expected = if team.rank() == 0 { done * (team.size() as u64 - 1).max(1) } else { 0 };
    verify("many calls", TOTAL.load(Relaxed).abs_diff(expected)).map(|()| seconds)
}

impl Workload {
    pub fn seconds_per_operation(self, metric: &str) -> Result<f64> {
        match metric {
            "rtt" => round_trip(farspan::on),
            "rtt_fast" => round_trip(farspan::on_fast),
            _ => Ok(farspan::spmd((self, metric.to_owned()), |team, (this, metric)| {
                this.on_team(team, &metric)
            })?[0]),
        }
    }

    fn on_team(self, team: &Team, metric: &str) -> Result<f64> {
        match metric {
            "barrier" => Ok(sample_together(team, 1, |_, count| {
                (0..count).try_for_each(|_| team.barrier())
            })?
            .0),
            "allreduce" => {
                let size = team.size() as u64;
                let once = |i| {
                    verify(
                        "all-reduce",
                        (team.all_reduce(i + team.rank() as u64, |a, b| a + b)?
                            != size * i + size * (size - 1) / 2)
                            .into(),
                    )
                };
                Ok(sample_together(team, 1, |_, count| (0..count).try_for_each(once))?.0)
            }
            "local_adds" | "local_loads" => self.at_home(team, metric == "local_adds"),
            "fanin" => fan_in(team, farspan::on),
            "fanin_fast" => fan_in(team, farspan::on_fast),
            "histo" | "histo_agg" => self.histogram(team, metric == "histo_agg"),
            "gather" | "gather_agg" => self.gather(team, metric == "gather_agg"),
            _ if metric.starts_with("busy_") => self.to_busy_partner(team, metric),
            _ => self.to_partner(team, metric),
        }
    }

    /// Locale 0 works on its partner's part, which starts at the returned index.
    fn tables(self, team: &Team) -> Result<(SharedArray<u64>, AtomicArray<u64>, usize)> {
        let table = SharedArray::from_fn(team, Block(self.slots * team.size()), value_of)?;
        Ok((table, AtomicArray::zeroed(team, Block(team.size()))?, self.slots * partner().index()))
    }

    fn to_partner(self, team: &Team, metric: &str) -> Result<f64> {
        let ((table, counters, base), last) = (self.tables(team)?, partner().index());
        // Page-aligned like the peers' buffer: memcpy's speed depends on it.
        let mut storage = vec![0; BLOCK + 512];
        let skip = storage.as_ptr().align_offset(4096);
        let buffer = &mut storage[skip..][..BLOCK];
        buffer.iter_mut().zip(0..).for_each(|(word, i)| *word = mix(i));
        let least = if metric == "put_rate" { WINDOW as u64 } else { 1 };
        let (seconds, done) = sample_together(team, least, |done, n| {
            let numbers = done..done + if team.rank() == 0 { n } else { 0 };
            let mut wrong = 0;
            match metric {
                "put8" => numbers.for_each(|i| table.put(base, i + 1)),
                "get8" => {
                    wrong = count(
                        numbers
                            .map(|i| base + i as usize % 8)
                            .map(|at| table.get(at) != value_of(at)),
                    )
                }
                "fadd8" => wrong = count(numbers.map(|i| counters.at(last).fetch_add(1) != i)),
                "put1m" => numbers.for_each(|i| {
                    buffer[0] = i + 1;
                    table.write(base, buffer);
                }),
                "get1m" => numbers.for_each(|_| {
                    buffer[BLOCK - 1] = 0;
                    table.read(base, buffer);
                    wrong += u64::from(buffer[BLOCK - 1] != value_of(base + BLOCK - 1));
                }),
                _ => numbers.step_by(WINDOW).for_each(|i| {
                    (0..WINDOW).for_each(|j| table.put_unordered(base + j, i + j as u64 + 1));
                    farspan::fence();
                }),
            }
            verify(metric, wrong)
        })?;
        let (local, target) = (table.to_local(), team.rank() == last);
        let wrong = match metric {
            "put8" if target => (local[0] != done).into(),
            "put1m" if target => {
                count((0..BLOCK).map(|i| local[i] != if i == 0 { done } else { mix(i as u64) }))
            }
            "put_rate" if target => {
                count((0..WINDOW).map(|j| local[j] != done - (WINDOW - j) as u64 + 1))
            }
            "get1m" if team.rank() == 0 => {
                count((0..BLOCK).map(|i| buffer[i] != value_of(base + i)))
            }
            _ => 0,
        };
        verify(metric, wrong).map(|()| seconds)
    }

    /// The partner computes, with no call to the runtime. A tenth of the way in, locale 0 does one operation.
    fn to_busy_partner(self, team: &Team, metric: &str) -> Result<f64> {
        let ((table, counters, base), last) = (self.tables(team)?, partner().index());
        let mut samples = Vec::new();
        for round in 0..5 {
            black_box(table.get(base));
            team.barrier()?;
            if team.rank() == 0 {
                compute(COMPUTE / 10);
                let start = Instant::now();
                let right = match metric {
                    "busy_put" => (table.put(base, round), true).1,
                    "busy_get" => table.get(base) == value_of(base),
                    "busy_fadd" => counters.at(last).fetch_add(1) == round,
                    _ => farspan::on(partner(), round, |round| round + 1).wait()? == round + 1,
                };
                samples.push(start.elapsed().as_secs_f64());
                verify(
                    metric,
                    u64::from(!right || (metric == "busy_put" && table.get(base) != round)),
                )?;
            } else if team.rank() == last {
                compute(COMPUTE);
            }
            team.barrier()?;
        }
        team.broadcast(0, || median(samples))
    }

    /// A locale's random indices, which it uses cyclically. There are as many as it has slots.
    fn indices(self, team: &Team, rank: usize) -> impl Iterator<Item = usize> {
        let all = (self.slots * team.size()) as u64;
        (rank * self.slots..(rank + 1) * self.slots).map(|i| mix(i as u64)).map(move |random| {
            (random % if self.skewed && random >> 63 == 1 { HOT_SLOTS } else { all }) as usize
        })
    }

    /// This locale's indices, as narrow as the peers'.
    fn stream(self, team: &Team) -> Result<Vec<u32>> {
        // Beside the table there are these, and a copy to check.
        if self.slots as u64 * 20 > farspan::memory_limit() {
            return Err(farspan::Error::other(
                "a locale needs memory for 2.5 tables; lower --table-mib",
            ));
        }
        let narrow = self.indices(team, team.rank()).map(u32::try_from).collect::<Result<_, _>>();
        narrow.map_err(|_| {
            farspan::Error::other("the tables together must be under 32 GiB; lower --table-mib")
        })
    }

    /// The same streams, folded onto each locale's own table, with no communication.
    fn at_home(self, team: &Team, adds: bool) -> Result<f64> {
        let mut stream = self.stream(team)?;
        stream.iter_mut().for_each(|index| *index %= self.slots as u32);
        let mut table = DistArray::from_fn(team, Block(self.slots * team.size()), |_| 1u64)?;
        let (local, mut loaded) = (table.local_mut(), 0);
        let (seconds, done) = sample_together(team, CHUNK as u64, |done, n| {
            for i in (done..done + n).step_by(CHUNK) {
                for &group in stream[i as usize % self.slots..][..CHUNK].as_chunks::<8>().0 {
                    if adds {
                        group.into_iter().for_each(|index| local[index as usize] += 1);
                    } else {
                        loaded += group.into_iter().map(|index| local[index as usize]).sum::<u64>();
                    }
                }
            }
            team.barrier()
        })?;
        let total = loaded + local.iter().sum::<u64>() - self.slots as u64;
        verify("local access", total.abs_diff(done)).map(|()| seconds)
    }

    fn histogram(self, team: &Team, aggregated: bool) -> Result<f64> {
        let (stream, layout) = (self.stream(team)?, Block(self.slots * team.size()));
        let runs = |done: u64, n: u64, len| {
            (done..done + n)
                .step_by(len)
                .map(|i| &stream[i as usize % self.slots..])
                .map(move |run| &run[..len])
        };
        // Written, like the peers' tables: page faults would pass for a run that is long enough to time.
        let zero = |_| 0u64;
        let ((seconds, done), mut local) = if aggregated {
            let mut table = DistArray::from_fn(team, layout, zero)?;
            let timed = sample_together(team, CHUNK as u64, |done, n| {
                table.update(
                    team,
                    |slot, ()| *slot += 1,
                    |updates| {
                        for run in runs(done, n, CHUNK) {
                            for &index in run {
                                updates.push(index as usize, ());
                            }
                        }
                    },
                )
            })?;
            (timed, table.local().to_vec())
        } else {
            let table = AtomicArray::from_fn(team, layout, zero)?;
            let timed = sample_together(team, WINDOW as u64, |done, n| {
                for run in runs(done, n, WINDOW) {
                    for &index in run {
                        table.at(index as usize).unordered().add(1);
                    }
                    farspan::fence();
                }
                team.barrier()
            })?;
            (timed, table.to_local())
        };
        // Taking every locale's updates away again must leave zeros.
        let (laps, rest) = (done / self.slots as u64, done as usize % self.slots);
        for rank in 0..team.size() {
            for (i, index) in self.indices(team, rank).enumerate().take(done as usize) {
                if let Some(slot) = local.get_mut(index.wrapping_sub(team.rank() * self.slots)) {
                    *slot = slot.wrapping_sub(laps + u64::from(i < rest));
                }
            }
        }
        verify("the histogram", count(local.iter().map(|&slot| slot != 0))).map(|()| seconds)
    }

    fn gather(self, team: &Team, aggregated: bool) -> Result<f64> {
        let (stream, len) = (self.stream(team)?, if aggregated { CHUNK } else { WINDOW });
        let table = DistArray::from_fn(team, Block(self.slots * team.size()), value_of)?;
        let mut buffer = vec![0; len];
        let timed = sample_together(team, len as u64, |done, n| {
            let wrong = table.read(team, |table| {
                let mut wrong = 0;
                for i in (done..done + n).step_by(len) {
                    let indices = stream[i as usize % self.slots..][..len]
                        .iter()
                        .map(|&index| index as usize);
                    if aggregated {
                        table.gather(indices.clone(), &mut buffer);
                    } else {
                        farspan::scope(|scope| {
                            for (index, to) in indices.clone().zip(&mut buffer) {
                                scope.get(table, index, to);
                            }
                        });
                    }
                    wrong +=
                        count(indices.zip(&buffer).map(|(index, &found)| found != value_of(index)));
                }
                wrong
            })?;
            verify("the gather", wrong)
        })?;
        Ok(timed.0)
    }
}
