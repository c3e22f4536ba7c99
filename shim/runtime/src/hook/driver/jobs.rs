//! Sharing the hook's work between two threads. Which job is slow depends on the image's filesystem.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{iter, panic, thread};

use anyhow::Result;

type Job<'a, T> = &'a (dyn Fn() -> Result<Vec<T>> + Sync);

/// Returns what all the jobs give, or the first error of a thread, which then takes no more.
pub fn run<T: Send>(jobs: &[Job<T>]) -> Result<Vec<T>> {
    let taken = AtomicUsize::new(0);
    let work = || {
        let mut given = Vec::new();
        for job in iter::from_fn(|| jobs.get(taken.fetch_add(1, Ordering::Relaxed))) {
            given.extend(job()?);
        }
        anyhow::Ok(given)
    };
    thread::scope(|scope| {
        // Under the container's limit on processes there may be no second one.
        let other = thread::Builder::new().spawn_scoped(scope, work);
        let mut given = work()?;
        if let Ok(other) = other {
            given.extend(other.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?);
        }
        Ok(given)
    })
}
