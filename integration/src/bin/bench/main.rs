//! The time that gpushim adds to runc, beside the time that nvidia-container-runtime adds.

mod cases;
mod memory;
mod peer;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use gpushim_integration::machines::Model;
use gpushim_integration::{image, isolate};

use self::cases::{CASES, Contender, Rig};

/// Times each runtime on a simulated 8-GPU node, interleaved in a shuffled order.
#[derive(Parser)]
struct Args {
    /// nvidia-container-runtime, with nvidia-ctk and nvidia-cdi-hook in the same folder.
    #[arg(long, value_name = "PATH")]
    peer: Option<PathBuf>,
    /// A glibc root filesystem with `true` and `sleep`, in place of the built-in one.
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
    /// How many libraries the built-in image has in its loader cache.
    #[arg(long, default_value_t = 500, conflicts_with = "image")]
    libraries: usize,
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Run only the cases whose names contain this.
    #[arg(long, default_value = "")]
    only: String,
}

const WARM_UP_ROUNDS: u32 = 3;

fn main() -> Result<()> {
    let args = Args::parse();
    isolate::restart_on(Model::Nvswitch8)?;
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build: its figures mean nothing.");
    }
    let mut contenders = vec![Contender::Runc, Contender::Gpushim];
    if let Some(path) = &args.peer {
        peer::install(path)?;
        contenders.push(Contender::Peer);
    }
    let built_in = || {
        image::small().and_then(|root| image::add_libraries(&root, args.libraries).map(|()| root))
    };
    let rig = Rig::new(args.image.map_or_else(built_in, Ok)?)?;

    println!(
        "Interquartile means of {} rounds, in ms. \"Added\" is the difference from runc in the same round.\n",
        args.rounds
    );
    println!("| Case | runc | gpushim adds | peer adds | ratio |\n|---|--:|--:|--:|--:|");
    let mut shuffler = fastrand::Rng::with_seed(1);
    let cases: Vec<_> = CASES.iter().filter(|case| case.name.contains(&args.only)).collect();
    ensure!(!cases.is_empty(), "no case has {:?} in its name", args.only);
    for case in cases {
        let mut order = contenders.clone();
        order.retain(|contender| *contender != Contender::Peer || case.peer_can);
        let mut times: [Vec<f64>; 3] = Default::default();
        for round in 0..WARM_UP_ROUNDS + args.rounds {
            shuffler.shuffle(&mut order);
            for contender in &order {
                let time: Duration = (case.time)(&rig, *contender)?;
                if round >= WARM_UP_ROUNDS {
                    times[*contender as usize].push(time.as_secs_f64() * 1e3);
                }
            }
        }
        let [runc, gpushim, peer] = times;
        let added = |times: Vec<f64>| {
            central(times.iter().zip(&runc).map(|(with, bare)| with - bare).collect())
        };
        let (ours, theirs) = (added(gpushim), added(peer));
        let cell = |value: Option<f64>, digits: usize| {
            value.map_or("".into(), |value| format!("{value:.digits$}"))
        };
        let ratio =
            ours.zip(theirs).filter(|(ours, _)| *ours > 0.0).map(|(ours, theirs)| theirs / ours);
        let cells = [cell(central(runc), 2), cell(ours, 2), cell(theirs, 2), cell(ratio, 1)];
        println!("| {} | {} |", case.name, cells.join(" | "));
    }
    memory::report(&rig)
}

/// The mean of the middle half. A start waits on the kernel in steps of milliseconds, between which
/// a median would jump.
fn central(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let middle = &values[values.len() / 4..values.len() - values.len() / 4];
    (!middle.is_empty()).then(|| middle.iter().sum::<f64>() / middle.len() as f64)
}
