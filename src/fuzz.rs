//! Runs each of Lockstep's own parsers on any bytes. None may panic. `fuzz/` has a target for each.

use std::sync::{Arc, LazyLock};

use bytes::{BufMut, Bytes, BytesMut};

use crate::capture::Assembler;
use crate::cluster::Known;
use crate::journal::change::{Change, Table};
use crate::journal::{self, Journal, Tail, block};
use crate::session::relay::{Context, Pipes, Relay, Step};
use crate::sql::ddl::Firings;
use crate::sql::effects::{Catalog, Form, Mentions};
use crate::sql::lexer::{self, Dialect, Encoding, Lexer};
use crate::sql::statement::Statement;
use crate::wire::backend::{Report, code};
use crate::wire::scram::{Challenge, Verifier};
use crate::wire::startup::Packet;
use crate::wire::{self, copy_text};

const JOURNAL_SIZE: u64 = 64 * 1024;

/// Cuts the input into pieces, each after a byte that says what it is and a byte with its length.
fn pieces(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let &[kind, length] = input.split_off(..2)? else { return None };
        Some((kind, input.split_off(..input.len().min(length.into()))?))
    })
}

/// A login, and then a conversation in which both the client and the lead say anything, and the lead can be lost.
pub fn frames(input: &[u8]) {
    let _ = Packet::parse(&Bytes::copy_from_slice(input));
    let _ = Challenge::new(Verifier::mock(b"", b""), b"SCRAM-SHA-256", input, None)
        .map(|(challenge, _)| challenge.verify(input));
    let (mut relay, [from_client, to_client, from_lead, to_lead]) = (Relay::default(), &mut <[BytesMut; 4]>::default());
    for (kind, piece) in pieces(input) {
        match kind {
            0 => from_client.put_slice(piece),
            1 => from_lead.put_slice(piece),
            2 if relay.is_mid_frame() => return,
            2 => {
                let is_over = piece.len() == 1 && relay.is_committing() && relay.complete_commit(to_client);
                relay.retract(to_client);
                from_lead.clear();
                if !is_over && relay.in_transaction() {
                    let error = Report::error(code::SERIALIZATION_FAILURE, "");
                    let requests = relay.rewind().unwrap_or_else(|| relay.abandon(error, true, to_client).0);
                    *from_client = [&requests, &from_client[..]].concat().as_slice().into();
                }
            }
            3..128 => wire::frame(from_client, kind, |out| out.put_slice(piece)),
            _ => wire::frame(from_lead, kind - 128, |out| out.put_slice(piece)),
        }
        loop {
            match relay.advance(&mut Pipes { from_client, to_client, from_lead, to_lead }) {
                Ok(Step::Transfer) => break,
                Ok(Step::Begin) => {
                    let _ = relay.vet(from_client);
                    relay.begin(Context {
                        known: Known::new(Catalog::default(), Default::default(), true),
                        ticket_function: 1,
                    })
                }
                Ok(Step::Settle(_)) => relay.settled(),
                Ok(Step::Permit(_)) => relay.permit(Ok(())),
                Ok(Step::Draw(_)) => {
                    relay.drawn(Ok(1..=1), None, &mut Pipes { from_client, to_client, from_lead, to_lead })
                }
                Ok(Step::Replayed { same: true }) => {}
                _ => return,
            }
        }
        to_lead.clear();
        if relay.may_flush() {
            to_client.clear();
        }
    }
}

/// Messages of a replication stream.
pub fn pgoutput(input: &[u8]) {
    static JOURNAL: LazyLock<(tempfile::TempDir, Arc<Journal>)> = LazyLock::new(|| {
        let folder = tempfile::tempdir().expect("there is a temporary folder");
        let journal = Journal::open(folder.path(), JOURNAL_SIZE).expect("a new journal opens");
        (folder, Arc::new(journal))
    });
    let mut assembler = Assembler::new(JOURNAL.1.clone());
    for (kind, piece) in pieces(input) {
        let message = Bytes::from([&[kind], piece].concat());
        if let Some((xid, doubts)) = assembler.doubts(&message) {
            assembler.resolve(xid, &doubts[..piece.len() % doubts.len()]);
        }
        if assembler.handle(message).is_err() {
            return;
        }
    }
}

/// A segment, whose pieces are mostly blocks with the right checksums, and the changes of a record.
pub fn journal(input: &[u8]) {
    let mut changes = Bytes::copy_from_slice(input);
    while Change::take(&mut changes).is_ok() {}
    let _ = Table::decode(input);
    copy_text::CopyText::new(2).feed(input);
    let read = || {
        let folder = tempfile::tempdir()?;
        let file = block::create(&folder.path().join(format!("{:020}.segment", 1)))?;
        block::write_preamble(&file, b"LSTPJRNL")?;
        pieces(input).try_fold(block::PREAMBLE_LENGTH, |offset, (kind, piece)| match kind {
            0 => std::os::unix::fs::FileExt::write_all_at(&file, piece, offset).map(|()| offset + piece.len() as u64),
            _ => block::write(&file, offset, piece),
        })?;
        let journal = Journal::open(folder.path(), JOURNAL_SIZE)?;
        for record in Tail::after(folder.path(), 0).read()? {
            let (_, mut changes) = (record.time(), journal.changes(&record)?);
            while changes.take()?.is_some() {}
        }
        Ok::<_, journal::Error>(())
    };
    let _ = read();
}

/// SQL, after a byte that chooses its encoding and its kind of strings.
pub fn sql(input: &[u8]) {
    const ENCODINGS: [&str; 7] = ["UTF8", "LATIN1", "GBK", "SJIS", "GB18030", "EUC_JP", "EUC_TW"];
    let Some((&choice, text)) = input.split_first() else { return };
    let encoding = Encoding::named(ENCODINGS[usize::from(choice) % ENCODINGS.len()].as_bytes());
    let dialect = Dialect { encoding, backslash_escapes: choice > 127 };
    Lexer::new(text, dialect).for_each(|token| drop(token.value()));
    lexer::split(text, dialect).statements.into_iter().for_each(|range| drop(Statement::new(&text[range], dialect)));
    Mentions::of(text, dialect, Form::Body);
    // DDL comes from the lead, in UTF-8.
    let mut firings =
        Firings::new(String::from_utf8_lossy(text).into_owned(), Dialect { encoding: Encoding::Utf8, ..dialect });
    ["CREATE TABLE", "ALTER TABLE", "GRANT"].into_iter().for_each(|tag| _ = firings.next(tag));
}

#[cfg(test)]
mod tests {
    /// Each target's folder has its first inputs, and any that once made it panic.
    #[test]
    fn no_kept_input_panics_nor_any_start_of_one() {
        let targets = [
            ("frames", super::frames as fn(&[u8])),
            ("pgoutput", super::pgoutput),
            ("journal", super::journal),
            ("sql", super::sql),
        ];
        for (name, run) in targets {
            let files = std::fs::read_dir(format!("{}/fuzz/inputs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
            let inputs: Vec<_> = files.map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect();
            assert!(!inputs.is_empty());
            inputs.iter().for_each(|input| (0..=input.len()).for_each(|length| run(&input[..length])));
        }
    }
}
