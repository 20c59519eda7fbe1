//! Copies to and from a region in pieces, so that the worker serves its connections in between.

use std::ops::Range;

use bytes::Bytes;
use tokio::task::{spawn_local, yield_now};
use weft::{Error, Region};

/// Tens of microseconds of copying, and a multiple of a word.
const PIECE: usize = 256 << 10;

pub(super) async fn read(region: Region, offset: usize, len: usize) -> Result<Bytes, Error> {
    let Some(pieces) = pieces(&region, offset, len) else { return region.read(offset, len) };
    let mut whole = Vec::with_capacity(len);
    for piece in pieces {
        whole.extend_from_slice(&region.read(piece.start, piece.len())?);
        yield_now().await;
    }
    Ok(whole.into())
}

/// A write that has begun always completes, so that a cancelled call leaves no partial write.
pub(super) async fn write(region: Region, offset: usize, bytes: Bytes) -> Result<(), Error> {
    let Some(pieces) = pieces(&region, offset, bytes.len()) else {
        return region.write(offset, &bytes);
    };
    let copy = spawn_local(async move {
        for piece in pieces {
            region.write(piece.start, &bytes[piece.start - offset..piece.end - offset])?;
            yield_now().await;
        }
        Ok(())
    });
    copy.await.map_err(|_| Error::Panicked)?
}

/// Splits a range at word boundaries. `None` if it is short, or out of bounds.
fn pieces(
    region: &Region,
    offset: usize,
    len: usize,
) -> Option<impl Iterator<Item = Range<usize>> + use<>> {
    let end = offset.checked_add(len).filter(|&end| len > PIECE && end <= region.info().len)?;
    let starts = (offset - offset % PIECE..end).step_by(PIECE);
    Some(starts.map(move |start| start.max(offset)..end.min(start + PIECE)))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use weft::{Atomics, RegionOptions, Worker, WorkerConfig};

    use super::*;

    const LEN: usize = 4 * PIECE;

    async fn with_region<F: Future<Output = ()> + 'static>(
        test: impl FnOnce(Region) -> F + Send + 'static,
    ) {
        let mut options = RegionOptions::new("r", LEN);
        options.atomics = Atomics::Cpu;
        let worker = Worker::start(WorkerConfig::default()).unwrap();
        worker.run(move |node| test(node.register(options).unwrap())).await.unwrap();
    }

    #[tokio::test]
    async fn a_long_copy_is_exact_or_is_refused_whole() {
        with_region(async |region| {
            let bytes = Bytes::from_iter((0..LEN - 8).map(|index| (index % 251) as u8 + 1));
            assert!(write(region.clone(), 9, bytes.clone()).await.is_err());
            assert!(read(region.clone(), usize::MAX, LEN).await.is_err());
            assert!(region.read(0, LEN).unwrap() == vec![0; LEN]);

            write(region.clone(), 3, bytes.clone()).await.unwrap();
            assert!(region.read(0, LEN).unwrap() == [&[0; 3], &*bytes, &[0; 5]].concat());
            assert!(read(region.clone(), 3, bytes.len()).await.unwrap() == bytes);
            assert!(pieces(&region, 3, LEN - 8).unwrap().skip(1).all(|it| it.start % 8 == 0));
        })
        .await;
    }

    #[tokio::test]
    async fn a_long_copy_lets_others_run_and_a_cancelled_write_still_ends() {
        with_region(async |region| {
            assert!(read(region.clone(), 0, LEN).now_or_never().is_none());
            assert!(write(region.clone(), 0, vec![1; LEN].into()).now_or_never().is_none());
            let mut ends_seen = Vec::new();
            for _ in 0..100 {
                ends_seen.push([0, LEN - 1].map(|offset| region.read(offset, 1).unwrap()[0]));
                yield_now().await;
            }
            ends_seen.dedup();
            assert_eq!(ends_seen, [[0, 0], [1, 0], [1, 1]]);
        })
        .await;
    }
}
