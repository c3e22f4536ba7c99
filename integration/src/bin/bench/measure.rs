//! Runs interleaved rounds, and prints the table of their results.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use gpushim_integration::shell::Outcome;

const WARM_UP_ROUNDS: u32 = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Who {
    /// The low-level runtime alone, which gives the container no GPU.
    Bare,
    Gpushim,
    Peer,
}

pub struct Table {
    rounds: u32,
    only: String,
}

impl Table {
    pub fn new(rounds: u32, only: String) -> Self {
        println!(
            "| Case | Bare (ms) | gpushim adds | Peer adds | Ratio | Peak MB |\n|---|--:|--:|--:|--:|--:|"
        );
        Self { rounds, only }
    }

    pub fn wants(&self, case: &str) -> bool {
        case.contains(&self.only)
    }

    /// Times each of `contenders` for `percent` of the rounds, and prints a row.
    pub fn row(
        &self,
        case: &str,
        percent: u32,
        contenders: &[Who],
        time: impl FnMut(Who) -> Result<f64>,
    ) -> Result<()> {
        self.row_with_memory(case, percent, contenders, None, time)
    }

    pub fn row_with_memory(
        &self,
        case: &str,
        percent: u32,
        contenders: &[Who],
        peak: Option<f64>,
        mut time: impl FnMut(Who) -> Result<f64>,
    ) -> Result<()> {
        if !self.wants(case) {
            return Ok(());
        }
        let (mut order, mut shuffler) = (contenders.to_vec(), fastrand::Rng::with_seed(1));
        let mut times: [Vec<f64>; 3] = Default::default();
        for round in 0..WARM_UP_ROUNDS + (self.rounds * percent).div_ceil(100) {
            shuffler.shuffle(&mut order);
            for who in &order {
                let time = time(*who)?;
                times[*who as usize].extend((round >= WARM_UP_ROUNDS).then_some(time));
            }
        }
        let [bare, gpushim, peer] = times;
        let bare_or_nothing = || bare.iter().chain(std::iter::repeat(&0.0));
        let [ours, theirs] = [gpushim, peer].map(|times| {
            central(times.iter().zip(bare_or_nothing()).map(|(with, bare)| with - bare).collect())
        });
        let ratio =
            ours.zip(theirs).filter(|(ours, _)| *ours > 0.0).map(|(ours, theirs)| theirs / ours);
        let cell = |value: Option<f64>, digits: usize| {
            value.map_or(String::new(), |value| format!("{value:.digits$}"))
        };
        let cells =
            [cell(central(bare), 2), cell(ours, 2), cell(theirs, 2), cell(ratio, 1), cell(peak, 1)];
        println!("| {case} | {} |", cells.join(" | "));
        Ok(())
    }
}

/// Returns the mean of the middle half of `values`. A start waits on the kernel in steps of
/// milliseconds, and a median would jump between those steps.
fn central(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let middle = &values[values.len() / 4..values.len() - values.len() / 4];
    (!middle.is_empty()).then(|| middle.iter().sum::<f64>() / middle.len() as f64)
}

/// Returns how long `command` takes, in ms. It gets no pipes, as a container would keep them open.
pub fn time(command: &mut Command) -> Result<f64> {
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let began = Instant::now();
    let status = command.status()?;
    let elapsed = began.elapsed();
    ensure!(
        status.success(),
        "{}",
        command
            .stderr(Stdio::piped())
            .succeed()
            .err()
            .map_or(format!("{command:?}: {status}"), |error| error.to_string())
    );
    Ok(elapsed.as_secs_f64() * 1e3)
}
