//! Sends one buffer over a reliable connection, and checks what arrives.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use ibverbs::{CompletionQueue, Context, ibv_qp_type, ibv_wc};

const TIMEOUT: Duration = Duration::from_secs(120);

pub enum Partner {
    Itself,
    Sender(TcpStream),
    Receiver(TcpStream),
}

/// Returns the rate in bits a second.
pub fn run(context: &Context, gid_index: u32, partner: &Partner, bytes: usize) -> Result<f64> {
    let (queue, domain) = (context.create_cq(4, 0)?, context.alloc_pd()?);
    let (sends, receives, stream) = match partner {
        Partner::Itself => (true, true, None),
        Partner::Sender(stream) => (false, true, Some(stream)),
        Partner::Receiver(stream) => (true, false, Some(stream)),
    };
    let words = bytes / size_of::<u64>();
    let pin =
        || domain.allocate::<u64>(words).context("cannot pin the buffer; raise the memlock limit");
    let (mut out, mut into) = (sends.then(pin).transpose()?, receives.then(pin).transpose()?);

    let prepared = domain
        .create_qp(&queue, &queue, ibv_qp_type::IBV_QPT_RC)
        .set_gid_index(gid_index)
        .build()?;
    let local = serde_json::to_string(&prepared.endpoint())?;
    let remote = stream.map_or(Ok(local.clone()), |stream| swap(stream, &local))?;
    let mut pair =
        prepared.handshake(serde_json::from_str(&remote)?).context("no route to the other GID")?;
    if let Some(buffer) = &mut into {
        // SAFETY: the buffer is not touched until its completion, and outlives the queue pair.
        unsafe { pair.post_receive(buffer, .., 0) }?;
    }
    out.iter_mut().flat_map(|buffer| buffer.iter_mut()).zip(1..).for_each(|(word, n)| *word = n);
    stream.map(|stream| swap(stream, "ready")).transpose()?;

    let began = Instant::now();
    if let Some(buffer) = &mut out {
        // SAFETY: the buffer is not touched until its completion, and outlives the queue pair.
        unsafe { pair.post_send(buffer, .., 1) }?;
    }
    wait(&queue, usize::from(sends) + usize::from(receives))?;
    let rate = bytes as f64 * 8.0 / began.elapsed().as_secs_f64();
    let arrived = into.iter().flat_map(|buffer| buffer.iter()).zip(1..).all(|(word, n)| *word == n);
    ensure!(arrived, "the bytes that arrived are not those that were sent");
    // The sender may still need this side's last acknowledgement.
    stream.map(|stream| swap(stream, "done")).transpose()?;
    Ok(rate)
}

/// Sends a line, and returns the other side's.
fn swap(mut stream: &TcpStream, line: &str) -> Result<String> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    writeln!(stream, "{line}")?;
    // The reader takes one byte at a time, because a larger buffer could swallow the next line.
    let reply = BufReader::with_capacity(1, stream).lines().next();
    Ok(reply.context("the other side has left; it may have fewer devices")??)
}

fn wait(queue: &CompletionQueue, mut completions: usize) -> Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    while completions > 0 {
        ensure!(Instant::now() < deadline, "nothing arrived in {} s", TIMEOUT.as_secs());
        for completion in queue.poll(&mut [ibv_wc::default()])? {
            if let Some((status, _)) = completion.error() {
                bail!("the transfer failed: {status:?}");
            }
            completions -= 1;
        }
        std::thread::yield_now();
    }
    Ok(())
}
