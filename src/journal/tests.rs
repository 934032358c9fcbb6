use std::os::unix::fs::FileExt;

use super::change::{Change, tag};
use super::*;
use crate::position::{Lsn, Position};

const SIZE: u64 = 1 << 20;

fn open(folder: &Path) -> Arc<Journal> {
    let journal = Journal::open(folder, SIZE).unwrap();
    if journal.heads().1.is_empty() {
        journal.rebase([("d".into(), Position::default())].into()).unwrap();
    }
    Arc::new(journal)
}

fn append(journal: &Journal, scripts: usize, length: usize) -> Arc<Record> {
    let mut spool = journal.spool();
    (0..scripts).for_each(|_| spool.push(tag::SCRIPT, &vec![b'x'; length]));
    let position = Position { epoch: 1, lsn: Lsn(journal.last() + 1) };
    journal.append(Record { database: "d".into(), position, ..Record::default() }, spool).unwrap()
}

fn mark_flushed(journal: &Journal) {
    let mut state = journal.state.lock();
    state.flushed = state.last;
}

fn flip(path: &Path, offset: u64) {
    let file = OpenOptions::new().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
}

async fn read_all(journal: &Arc<Journal>) -> Result<Vec<Arc<Record>>, Error> {
    let (mut cursor, mut all) = (Cursor::after(journal, 0), Vec::new());
    while cursor.index() < journal.last() {
        all.extend(cursor.read().await?);
    }
    Ok(all)
}

#[tokio::test]
async fn records_come_back_in_order_and_chained_across_segments_and_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let journal = open(folder.path());
    let written: Vec<_> = (0..300).map(|_| append(&journal, 1, 1000)).collect();
    assert!(journal.state.lock().segments.len() > 2);
    assert!(written.windows(2).all(|pair| pair[1].previous == pair[0].position));

    let reopened = open(folder.path());
    assert_eq!(reopened.heads(), journal.heads());
    assert_eq!(read_all(&reopened).await.unwrap(), written);
}

#[tokio::test]
async fn a_tail_torn_at_any_byte_costs_only_the_last_record() {
    let folder = tempfile::tempdir().unwrap();
    let journal = open(folder.path());
    let kept = append(&journal, 1, 10);
    let start = journal.state.lock().offset;
    append(&journal, 1, 10);
    let path = segment::path(folder.path(), 1);
    let whole = fs::read(&path).unwrap();
    for cut in start..journal.state.lock().offset {
        fs::write(&path, &whole[..cut as usize]).unwrap();
        let reopened = open(folder.path());
        assert_eq!(reopened.heads(), (1, [("d".into(), kept.position)].into()));
        assert_eq!(append(&reopened, 1, 3).previous, kept.position);
    }
}

#[test]
fn damage_to_a_flushed_record_is_refused_and_named() {
    let folder = tempfile::tempdir().unwrap();
    let journal = open(folder.path());
    let start = journal.state.lock().offset;
    append(&journal, 1, 100);
    mark_flushed(&journal);
    append(&journal, 1, 100);
    flip(&segment::path(folder.path(), 1), start + 50);
    let error = Journal::open(folder.path(), SIZE).err().unwrap().to_string();
    assert!(error.ends_with(&format!("00000000000000000001.segment is damaged at byte {start}")), "{error}");
}

#[tokio::test]
async fn damage_in_an_older_segment_stops_the_reader() {
    let folder = tempfile::tempdir().unwrap();
    let journal = open(folder.path());
    (0..300).for_each(|_| drop(append(&journal, 1, 1000)));
    flip(&segment::path(folder.path(), 1), 5000);
    std::assert_matches!(read_all(&open(folder.path())).await, Err(Error::Damaged { .. }));
}

#[test]
fn a_newer_format_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    drop(open(folder.path()));
    flip(&segment::path(folder.path(), 1), 10);
    assert!(matches!(Journal::open(folder.path(), SIZE), Err(Error::Version { version: 257, .. })));
}

#[test]
fn an_unflushed_record_whose_bulk_file_is_short_is_a_torn_tail() {
    let folder = tempfile::tempdir().unwrap();
    let journal = open(folder.path());
    append(&journal, 1, 10);
    let large = append(&journal, 600, 1000);
    assert_eq!(open(folder.path()).last(), 2);
    OpenOptions::new().write(true).open(bulk::path(folder.path(), large.index)).unwrap().set_len(300_000).unwrap();
    assert_eq!(open(folder.path()).last(), 1);
    assert!(files(folder.path(), bulk::EXTENSION).unwrap().is_empty());
}

#[test]
fn a_spool_rolls_back_into_the_middle_of_a_block_on_disk() {
    let folder = tempfile::tempdir().unwrap();
    let journal = open(folder.path());
    let mut spool = journal.spool();
    spool.push(tag::SCRIPT, b"kept");
    let mark = spool.mark();
    (0..900).for_each(|_| spool.push(tag::SCRIPT, &[0; 1000]));
    spool.roll_back(mark);
    spool.push(tag::SCRIPT, b"too");
    let mut changes = journal.changes(&journal.append(Record::default(), spool).unwrap()).unwrap();
    let all: Vec<_> = std::iter::from_fn(|| changes.take().unwrap()).collect();
    assert_eq!(all, [Change::Script("kept".into()), Change::Script("too".into())]);
}

#[tokio::test]
async fn trimming_keeps_the_size_but_spares_one_large_transaction_that_is_needed() {
    let folder = tempfile::tempdir().unwrap();
    let journal = open(folder.path());
    append(&journal, 3000, 1000);
    append(&journal, 1, 10);
    journal.maintain(0).unwrap();
    assert_eq!(read_all(&journal).await.unwrap().len(), 2);

    for _ in 0..3000 {
        append(&journal, 1, 1000);
        journal.maintain(journal.last()).unwrap();
    }
    let on_disk: u64 = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum();
    assert!((SIZE / 2..=SIZE).contains(&on_disk), "{on_disk}");
}
