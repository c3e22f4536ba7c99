//! Running jobs on two threads. They share one queue, because which job is slowest depends on the
//! image's filesystem.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

use anyhow::Result;

use crate::log::PassOver;

type Job<'a, T> = &'a (dyn Fn() -> Result<Vec<T>> + Sync);

/// Returns the results of all the jobs together, or the first error.
pub fn run<T: Send>(jobs: &[Job<T>]) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut results = Vec::new();
        while let Some(job) = jobs.get(next.fetch_add(1, Ordering::Relaxed)) {
            results.extend(job()?);
        }
        anyhow::Ok(results)
    };
    thread::scope(|scope| {
        // The container's limit on processes may forbid a second thread.
        let other = thread::Builder::new().spawn_scoped(scope, work).pass_over("a second thread");
        let mut results = work()?;
        if let Some(other) = other {
            results.extend(other.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?);
        }
        Ok(results)
    })
}
