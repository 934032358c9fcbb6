//! What a session has set up on its backend, so that it can be set up again on another.

use std::sync::{Arc, LazyLock};

use bytes::{BufMut, Bytes, BytesMut};
use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::limits::{PREPARED_SIZE_MAX, STATEMENT_OVERHEAD};
use super::prepared::Prepared;
use crate::cluster::Known;
use crate::node::oids::FIRST_USER_OID;
use crate::node::pool::{Holdings, Tag, Wish};
use crate::node::profile::Habits;
use crate::sql::effects::{Flags, Reference};
use crate::sql::statement::{Kind, Statement};
use crate::wire::{backend, frontend};

/// With more names in doubt than this, the session is taken to have unseen state.
const DOUBTS_MAX: usize = 20_000;
/// With more custom settings than this, they all count as one whose name is not known.
const CUSTOM_NAMES_MAX: usize = 64;
/// With more settings than this, the session has state that only its backend holds.
const SETTINGS_MAX: usize = 500;
/// With more types than this, it is taken to know them all.
const TYPES_MAX: usize = 100_000;

/// Stands for a cursor, or for a name that the server will say it does not know.
static UNSEEN: LazyLock<Arc<Prepared>> =
    LazyLock::new(|| Prepared::new(Statement::unknown(Flags::WRITES), Bytes::new()));

#[derive(Clone, Default)]
pub struct Memory {
    /// The lasting effects of all that the session has run.
    pub(super) flags: Flags,
    /// What the backend that it is talking to has.
    pub held: Box<Holdings>,
    defaults: Habits,
    pub(super) habits: Habits,
    /// Of `settings`, or 0 for none.
    digest: u128,
    custom_names: Vec<u64>,
    last_use: u64,
    /// The names that mean the same to the backend as to the session, once this round has run so far.
    aligned: FxHashSet<Bytes>,
    is_all_aligned: bool,
    /// Names that it used while the catalog may not have shown what they lead to.
    doubts: FxHashSet<Reference>,
    /// Users' types whose OIDs the client has been told, or has used.
    types: FxHashSet<u32>,
    statements: FxHashMap<Bytes, Arc<Prepared>>,
    /// What those take, or more, since closing one takes nothing off.
    statements_size: usize,
    /// How to take back each change to `statements` since the transaction began.
    undo: Vec<(Bytes, Option<Arc<Prepared>>)>,
    /// How many of those the client may know of.
    released: usize,
    /// Statements of this round whose Parse has not been answered.
    parsing: FxHashMap<Bytes, Arc<Prepared>>,
    unnamed_portal: Option<Arc<Prepared>>,
    portals: FxHashMap<Bytes, Arc<Prepared>>,
    /// Committed SET and RESET statements, the last of each setting, in order.
    settings: Vec<Arc<Prepared>>,
    uncommitted_settings: Vec<Arc<Prepared>>,
}

impl Memory {
    /// Starts from the habits that a session has before it sets anything.
    pub fn new(defaults: Habits) -> Memory {
        Memory { defaults, habits: defaults, last_use: rand::random(), ..Memory::default() }
    }

    pub(super) fn parse(&mut self, prepared: &Arc<Prepared>) -> Bytes {
        let (name, _, types) = prepared.parts();
        self.see_types(backend::type_list(types));
        let name = prepared.source.slice_ref(name);
        self.parsing.insert(name.clone(), prepared.clone());
        name
    }

    pub(super) fn bind(&mut self, portal: &[u8], statement: &[u8]) -> Arc<Prepared> {
        let prepared = self.executed(statement).unwrap_or(&UNSEEN).clone();
        match portal {
            [] => self.unnamed_portal = Some(prepared.clone()),
            _ => drop(self.portals.insert(Bytes::copy_from_slice(portal), prepared.clone())),
        }
        prepared
    }

    pub(super) fn portal(&self, name: &[u8]) -> Arc<Prepared> {
        let portal = if name.is_empty() { self.unnamed_portal.as_ref() } else { self.portals.get(name) };
        portal.unwrap_or(&UNSEEN).clone()
    }

    /// The statement behind a Describe, if the reply can tell something new of it.
    pub(super) fn undescribed(&self, is_statement: bool, name: &[u8]) -> Option<Arc<Prepared>> {
        let prepared = match name {
            _ if is_statement => self.executed(name),
            [] => self.unnamed_portal.as_ref(),
            _ => self.portals.get(name),
        };
        prepared.filter(|prepared| is_statement || !prepared.has_shape() && !prepared.parts().0.is_empty()).cloned()
    }

    pub(super) fn close_portal(&mut self, name: &[u8]) {
        self.portals.remove(name);
    }

    pub(super) fn executed(&self, name: &[u8]) -> Option<&Arc<Prepared>> {
        self.parsing.get(name).or_else(|| self.statements.get(name))
    }

    /// The statement under a name, as far as the server has confirmed.
    pub(super) fn statement(&self, name: &[u8]) -> Option<&Arc<Prepared>> {
        self.statements.get(name)
    }

    pub(super) fn statement_count(&self) -> usize {
        self.statements.len()
    }

    /// Counts a statement in, if it fits.
    pub(super) fn has_room_for_statement(&mut self, length: usize) -> bool {
        let size = length + STATEMENT_OVERHEAD;
        if self.statements_size + size > PREPARED_SIZE_MAX {
            let all = self.statements.values().chain(self.parsing.values());
            self.statements_size = all.map(|prepared| prepared.source.len() + STATEMENT_OVERHEAD).sum();
        }
        let fits = self.statements_size + size <= PREPARED_SIZE_MAX;
        self.statements_size += if fits { size } else { 0 };
        fits
    }

    pub(super) fn portal_count(&self) -> usize {
        self.portals.len()
    }

    /// For the end of a round in a transaction that cannot be run again.
    pub(super) fn forget_undo(&mut self) {
        (self.undo, self.released) = (Vec::new(), 0);
    }

    pub(super) fn is_aligned(&self, name: &[u8]) -> bool {
        self.is_all_aligned || self.aligned.contains(name) || self.parsing.contains_key(name)
    }

    /// Takes note that a name is about to be aligned, and says whether it was not yet.
    pub(super) fn align(&mut self, name: &[u8]) -> bool {
        !self.is_aligned(name) && self.aligned.insert(Bytes::copy_from_slice(name))
    }

    pub(super) fn align_all(&mut self) {
        self.is_all_aligned = true;
    }

    /// The backend has prepared a statement from this frame, in that version of the catalog, or closed one.
    pub(super) fn hold(&mut self, name: Bytes, source: Option<Bytes>, version: u64) {
        match source {
            Some(source) => self.held.statements.insert(name, (source, version)),
            None => self.held.statements.remove(&name),
        };
    }

    /// The server has prepared one of the session's statements, or closed one.
    pub(super) fn confirm(&mut self, name: Bytes, prepared: Option<Arc<Prepared>>, version: u64) {
        self.hold(name.clone(), prepared.as_ref().map(|prepared| prepared.source.clone()), version);
        let before = match prepared {
            Some(prepared) => {
                if self.parsing.get(&name).is_some_and(|pending| Arc::ptr_eq(pending, &prepared)) {
                    self.parsing.remove(&name);
                }
                self.statements.insert(name.clone(), prepared)
            }
            None => self.statements.remove(&name),
        };
        // Of the unnamed statement, which changes all the time, only the first is worth keeping.
        if !name.is_empty() || self.undo.iter().rev().take(8).all(|(earlier, _)| !earlier.is_empty()) {
            self.undo.push((name, before));
        }
    }

    /// Changes the unnamed statement without telling a backend, which gets it when it is used.
    pub(super) fn replace_unnamed(&mut self, prepared: Option<Arc<Prepared>>) {
        match prepared {
            Some(prepared) => self.statements.insert(Bytes::new(), prepared),
            None => self.statements.remove(b"".as_slice()),
        };
    }

    /// Tells its settings from any others, if they are known.
    pub(super) fn settings_digest(&self) -> Option<u128> {
        (!self.flags.contains(Flags::KEEPS_STATE) && !self.has_doubts()).then_some(self.digest)
    }

    pub(super) fn forget_unnamed(&mut self) {
        if !self.statements.is_empty() && self.statements.contains_key(b"".as_slice()) {
            self.confirm(Bytes::new(), None, 0);
        } else if !self.held.statements.is_empty() {
            self.hold(Bytes::new(), None, 0);
        }
    }

    /// A statement has run to its end.
    pub(super) fn complete(&mut self, prepared: &Arc<Prepared>, rolled_back: bool) {
        match &prepared.statement.kind {
            Kind::Set(_) if self.settings.len() + self.uncommitted_settings.len() >= SETTINGS_MAX => {
                self.flags |= Flags::KEEPS_STATE
            }
            Kind::Set(_) => remember(&mut self.uncommitted_settings, prepared.clone()),
            Kind::RollbackToSavepoint if self.uncommitted_settings.is_empty() => {}
            Kind::RollbackToSavepoint => self.flags |= Flags::KEEPS_STATE,
            _ if rolled_back => self.roll_back(),
            Kind::Prepare(name) => {
                let statement = Statement { kind: Kind::Other, mentions: prepared.statement.mentions.clone() };
                self.confirm(name.clone(), Some(Prepared::new(statement, prepared.as_query())), 0);
                self.flags |= Flags::SEES_STATEMENTS;
            }
            Kind::Deallocate(Some(name)) => self.confirm(name.clone(), None, 0),
            Kind::Deallocate(None) => self.deallocate_all(),
            Kind::DiscardAll => {
                self.deallocate_all();
                self.settings.clear();
                self.settings_changed();
                self.doubts.clear();
                self.flags &= Flags::READS_TYPES;
            }
            _ => {}
        }
    }

    fn deallocate_all(&mut self) {
        self.held.statements.retain(|name, _| name.is_empty());
        let named = self.statements.extract_if(|name, _| !name.is_empty());
        self.undo.extend(named.map(|(name, prepared)| (name, Some(prepared))));
    }

    pub(super) fn commit(&mut self) {
        if !self.uncommitted_settings.is_empty() {
            self.uncommitted_settings.drain(..).for_each(|setting| remember(&mut self.settings, setting));
            self.settings_changed();
        }
    }

    pub(super) fn roll_back(&mut self) {
        self.uncommitted_settings.clear();
    }

    pub(super) fn release(&mut self) {
        self.released = self.undo.len();
    }

    pub(super) fn end_round(&mut self, ends_transaction: bool) {
        self.forget_round();
        if ends_transaction {
            self.portals.clear();
            self.undo.clear();
            (self.unnamed_portal, self.released) = (None, 0);
        }
    }

    /// Goes back to the start of the transaction, or only as far as the client can know.
    pub(super) fn rewind(&mut self, to_start: bool) {
        self.released = if to_start { 0 } else { self.released };
        for (name, before) in self.undo.drain(self.released..).rev() {
            match before {
                Some(prepared) => self.statements.insert(name, prepared),
                None => self.statements.remove(&name),
            };
        }
        self.forget_round();
        self.roll_back();
    }

    fn forget_round(&mut self) {
        self.parsing.clear();
        self.aligned.clear();
        self.is_all_aligned = false;
    }

    /// Takes note of what a statement may leave in the backend.
    pub(super) fn absorb(&mut self, flags: Flags) {
        self.flags |= flags & (Flags::KEEPS_STATE | Flags::HIDES_CODE | Flags::READS_TYPES);
        if flags.intersects(Flags::NAMES_SETTING | Flags::KEEPS_STATE) {
            self.name_setting(b"");
        }
    }

    /// Takes note of a custom setting. The empty name stands for any.
    pub(super) fn name_setting(&mut self, name: &[u8]) {
        let hash = xxh3_64(if self.custom_names.len() < CUSTOM_NAMES_MAX { name } else { b"" });
        for names in [&mut self.custom_names, &mut self.held.custom_names] {
            if !names.contains(&hash) {
                names.push(hash);
            }
        }
    }

    pub fn has_doubts(&self) -> bool {
        !self.doubts.is_empty()
    }

    /// Looks the names in doubt up, if the catalog is current.
    pub fn resolve(&mut self, known: &Known) {
        if self.has_doubts() && known.is_current() {
            let doubts = std::mem::take(&mut self.doubts);
            self.absorb(if doubts.len() > DOUBTS_MAX {
                Flags::UNKNOWN
            } else {
                known.catalog.effects(doubts.into_iter()).flags
            });
        }
    }

    pub(super) fn see_types(&mut self, oids: impl Iterator<Item = u32>) {
        self.types.extend(oids.filter(|&oid| oid >= FIRST_USER_OID));
        if self.types.len() > TYPES_MAX {
            self.types.clear();
            self.flags |= Flags::READS_TYPES;
        }
    }

    pub(super) fn doubt(&mut self, references: impl Iterator<Item = Reference>) {
        self.doubts.extend(references.take(DOUBTS_MAX + 1 - self.doubts.len()));
    }

    /// Whether [`Memory::obstacle`] needs a current catalog to answer.
    pub fn needs_catalog(&self) -> bool {
        !self.doubts.is_empty() || !self.types.is_empty() || self.flags.contains(Flags::READS_TYPES)
    }

    /// What keeps the session from going on with another backend, if anything does. The old
    /// catalog is given if that backend is on another node.
    pub fn obstacle(&self, new: &Known, old: Option<&Known>) -> Option<&'static str> {
        let flags = self.flags | new.catalog.effects(self.doubts.iter().copied()).flags;
        if flags.contains(Flags::KEEPS_STATE) || self.doubts.len() > DOUBTS_MAX {
            return Some(
                "It may have temporary objects, advisory locks, held cursors, channels that it listens to, or settings made by a function.",
            );
        }
        let old = old?;
        let has_moved = |oid: &u32| old.types.get(oid).is_none_or(|name| new.types.get(oid) != Some(name));
        let misled =
            self.types.iter().any(has_moved) || flags.contains(Flags::READS_TYPES) && old.types.keys().any(has_moved);
        misled.then_some("It knows types by OIDs that are different on the new lead.")
    }

    /// Writes the Queries that make its settings, and says how many there are.
    pub fn put_settings(&self, out: &mut BytesMut) -> usize {
        self.settings.iter().for_each(|setting| out.put_slice(&setting.as_query()));
        self.settings.len()
    }

    /// Writes the messages that prepare its named statements on a new backend, each with a
    /// ReadyForQuery, and says how many there are.
    pub fn put_statements(&self, held: &mut Holdings, out: &mut BytesMut) -> usize {
        for (name, prepared) in self.statements.iter().filter(|(name, _)| !name.is_empty()) {
            held.statements.insert(name.clone(), (prepared.frame().clone(), 0));
            out.put_slice(prepared.frame());
            if prepared.is_parsed() {
                frontend::sync(out);
            }
        }
        held.statements.len()
    }

    pub fn wish<'a>(&'a self, tag: &'a Tag) -> Wish<'a> {
        Wish { tag, settings: self.digest, custom_names: &self.custom_names, last_use: self.last_use }
    }

    /// Marks the backend on the lead as being in this session's state.
    pub fn sign(&mut self) {
        self.last_use = self.last_use.wrapping_add(1);
        (self.held.settings, self.held.last_use) = (self.digest, self.last_use);
    }

    /// Whether it has state that only its present backend on the lead holds.
    pub fn is_pinned(&self) -> bool {
        self.flags.intersects(Flags::KEEPS_STATE | Flags::HIDES_CODE | Flags::RECALLS | Flags::SEES_STATEMENTS)
    }

    /// Whether DISCARD ALL leaves nothing of it in a backend.
    pub fn resets_fully(&self) -> bool {
        !self.flags.intersects(Flags::KEEPS_STATE | Flags::HIDES_CODE)
            && !self.has_doubts()
            && self.custom_names.is_empty()
    }

    fn settings_changed(&mut self) {
        let mut queries = BytesMut::new();
        self.digest = if self.put_settings(&mut queries) == 0 { 0 } else { xxh3_128(&queries) };
        self.habits = self.defaults;
        for setting in &self.settings {
            match (&setting.statement.kind, setting.value()) {
                (Kind::Set(name), Some(value)) => self.habits.observe(name, &value),
                (Kind::Set(name), None) if name == "all" => self.habits = self.defaults,
                _ => {}
            }
        }
    }
}

/// DateStyle has two parts, and a SET that names one keeps the other.
fn replaces(later: &Prepared, earlier: &Prepared) -> bool {
    let is_partial = matches!(&later.statement.kind, Kind::Set(name) if name == "datestyle");
    later.statement.kind == earlier.statement.kind && (!is_partial || later.as_query() == earlier.as_query())
}

fn remember(settings: &mut Vec<Arc<Prepared>>, setting: Arc<Prepared>) {
    // A role that is no longer in force may be what allowed a setting that is.
    let is_role = matches!(&setting.statement.kind, Kind::Set(name) if name == "role");
    settings.retain(|earlier| is_role || !replaces(&setting, earlier));
    settings.push(setting);
    settings.reverse();
    settings.dedup_by(|earlier, later| replaces(later, earlier));
    settings.reverse();
}
