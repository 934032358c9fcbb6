//! What a statement may do, judged from the names in it and from what those names lead to.
//!
//! Every name counts as every table and function that has it, in any schema, and each of those
//! brings the names in its own defaults, triggers, rules, policies or body. The answer can be too
//! large but not too small, and it needs no grammar.

use bitflags::bitflags;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::lexer::{Dialect, Encoding, Kind, Lexer, Token};

/// PostgreSQL cuts identifiers to this many bytes.
const NAME_LENGTH_MAX: usize = 63;
/// Past this many sequences, looking for the ones in use is cheaper than reading them all.
const SEQUENCES_MAX: usize = 8;
/// A text is searched to its end for a word this often at most, or the time would be quadratic.
const FAR_LOOKS_MAX: u8 = 32;
/// The words that start a statement which changes the schema, roles or databases.
pub const DEFINING_WORDS: &[&str] =
    &["create", "alter", "drop", "grant", "revoke", "comment", "security", "refresh", "import", "reassign"];

/// The words that start a statement, in a function, which writes no row and is no pure read either.
const NODE_BOUND_WORDS: &[&str] = &[
    "lock",
    "notify",
    "unlisten",
    "analyze",
    "analyse",
    "cluster",
    "reindex",
    "checkpoint",
    "show",
    "explain",
    "open",
];

bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u32 {
        /// It may take a transaction id.
        const WRITES = 1;
        /// It may change what leaves no trace in the stream.
        const UNTRACED = 1 << 1;
        /// It may commit part-way, as a procedure can.
        const COMMITS = 1 << 2;
        /// It may leave state in the session that another node cannot be given.
        const KEEPS_STATE = 1 << 3;
        /// It may leave code in the session that the catalog does not show.
        const HIDES_CODE = 1 << 4;
        /// It may act outside the database, so it must not run twice.
        const EXTERNAL = 1 << 5;
        /// It writes to a system catalog directly.
        const EDITS_CATALOG = 1 << 6;
        /// It may leave untraced work to a deferred trigger, which runs after the ticket.
        const DEFERS = 1 << 7;
        /// It runs REASSIGN OWNED, which only a ticket in the same transaction can see.
        const REASSIGNS = 1 << 8;
        /// It may tell the client the OIDs of types.
        const READS_TYPES = 1 << 9;
        /// A rule may add rows to its reply, which only the simple protocol delivers.
        const ADDS_ROWS = 1 << 10;
        /// It may read what differs between nodes, or is no query at all.
        const LOCAL = 1 << 11;
        /// It may call a function that is not known to be a pure read.
        const IMPURE = 1 << 12;
        /// A comment in it asks for the lead.
        const HINTED = 1 << 13;
        /// It may ask for the sequence value that the session drew last.
        const RECALLS = 1 << 14;
        /// It may list prepared statements, or name one that its text does not show.
        const SEES_STATEMENTS = 1 << 15;
        /// It may give a backend the name of a custom setting, which no reset takes away.
        const NAMES_SETTING = 1 << 16;
        /// It may ask when its transaction began.
        const READS_CLOCK = 1 << 17;
        /// It needs the full ticket.
        const OPAQUE = Self::WRITES.bits() | Self::UNTRACED.bits();
        /// Nothing is known of it.
        const UNKNOWN = Self::OPAQUE.bits() | Self::KEEPS_STATE.bits() | Self::HIDES_CODE.bits()
            | Self::EXTERNAL.bits() | Self::DEFERS.bits() | Self::SEES_STATEMENTS.bits();
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    pub flags: Flags,
    /// The sequences that it may draw from, by their OID on the lead.
    pub sequences: Vec<u32>,
}

impl Effects {
    /// Adds another's effects, and says whether that changed anything.
    pub fn absorb(&mut self, other: &Effects) -> bool {
        let before = (self.flags, self.sequences.len());
        self.flags |= other.flags;
        for sequence in &other.sequences {
            if !self.sequences.contains(sequence) {
                self.sequences.push(*sequence);
            }
        }
        if self.sequences.len() > SEQUENCES_MAX {
            self.flags |= Flags::OPAQUE;
        }
        if self.flags.contains(Flags::UNTRACED) {
            self.sequences.clear();
        }
        before != (self.flags, self.sequences.len())
    }
}

impl From<Flags> for Effects {
    fn from(flags: Flags) -> Effects {
        Effects { flags, sequences: Vec::new() }
    }
}

/// How a text uses a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Use {
    /// Reads the table, or calls the function.
    Mention,
    /// Changes rows of the table.
    Write,
    /// Evaluates the table's defaults.
    Insert,
    /// Names the table right after UPDATE, INTO or DELETE FROM.
    Target,
    /// Calls `nextval` on the sequence.
    Draw,
    /// Calls the built-in function. A column of the same name does not.
    Call,
}

/// A hashed name and its use. Two names with one hash only get each other's effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reference(Use, u64);

impl Reference {
    pub fn new(usage: Use, name: &[u8]) -> Reference {
        Reference(usage, xxh3_64(&name[..name.len().min(NAME_LENGTH_MAX)]))
    }

    /// Stands for the functions behind operators, casts and domains, which run without being named.
    fn ambient() -> Reference {
        Reference::new(Use::Mention, b"")
    }
}

/// What a text shows by itself.
#[derive(Clone, Debug, Default)]
pub struct Mentions {
    pub flags: Flags,
    references: Vec<Reference>,
    /// It has a CALL, and a procedure can commit.
    pub calls: bool,
    writes: bool,
    inserts: bool,
    far_looks: u8,
}

/// Whether a text is one SQL statement, or the body of a function or a DO block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Statement,
    Body,
}

impl Mentions {
    pub fn of(text: &[u8], dialect: Dialect, form: Form) -> Mentions {
        let mut mentions = Mentions { references: Vec::with_capacity((text.len() / 4).min(64)), ..Mentions::default() };
        let mut lexer = Lexer::new(text, dialect);
        let mut previous: Option<Token> = None;
        while let Some(token) = lexer.next() {
            if token.is_name() {
                mentions.name(token, previous, &lexer, dialect, form);
            } else if token.text == b"&" && previous.is_some_and(|previous| previous.is("u")) {
                mentions.flags |= Flags::OPAQUE;
            }
            previous = Some(token);
        }
        mentions.flags.set(Flags::WRITES, mentions.writes || mentions.flags.contains(Flags::WRITES));
        mentions
    }

    fn name(&mut self, token: Token, previous: Option<Token>, ahead: &Lexer, dialect: Dialect, form: Form) {
        let name = token.value();
        let follows = |words: &[&str]| previous.is_some_and(|previous| previous.is_any(words));
        let precedes = |words: &[&str]| ahead.clone().next().is_some_and(|next| next.is_any(words));
        let opens =
            || previous.is_none() || (form == Form::Body && follows(&[";", "begin", "then", "else", "loop", "atomic"]));
        let assigned = || precedes(&[":", "=", ".", "["]);
        if !name.is_ascii() && (dialect.encoding != Encoding::Utf8 || name.len() > NAME_LENGTH_MAX) {
            self.flags |= Flags::OPAQUE;
        }

        self.flags |= placement(&name, ahead.clone());
        if ahead.precedes_parenthesis() {
            self.references.push(Reference::new(Use::Call, &name));
        }
        match (token.kind, &*name) {
            (_, b"nextval") => return self.draw(ahead.clone()),
            (_, b"set_config") if !sets_locally(ahead.clone()) => self.flags |= Flags::KEEPS_STATE,
            (_, b"pg_temp") if precedes(&["."]) => self.flags |= Flags::KEEPS_STATE | Flags::HIDES_CODE,
            (Kind::Word, b"insert" | b"merge" | b"default") => (self.writes, self.inserts) = (true, true),
            (Kind::Word, b"update" | b"delete") => self.writes = true,
            (Kind::Word, b"share") if follows(&["for", "key"]) => self.flags |= Flags::WRITES,
            (Kind::Word, b"into") if form == Form::Statement && !follows(&["insert", "merge"]) => {
                self.flags |= Flags::OPAQUE
            }
            (Kind::Word, b"temp" | b"temporary")
                if follows(&["create", "global", "local", "replace"])
                    || (form == Form::Statement && follows(&["into"])) =>
            {
                let dropped = self.may_look_far()
                    && pairs(ahead.clone()).any(|(first, second)| first.is("commit") && second.is("drop"));
                self.flags |=
                    if dropped { Flags::OPAQUE } else { Flags::OPAQUE | Flags::KEEPS_STATE | Flags::HIDES_CODE };
            }
            (Kind::Word, b"rule") if follows(&["create", "replace"]) => self.flags |= Flags::ADDS_ROWS,
            (Kind::Word, b"hold") if follows(&["with"]) => self.flags |= Flags::OPAQUE | Flags::KEEPS_STATE,
            (Kind::Word, b"program")
                if follows(&["from", "to"]) && ahead.clone().next().is_some_and(|next| next.is_string()) =>
            {
                self.flags |= Flags::EXTERNAL
            }
            (Kind::Word, b"execute") if form == Form::Body && !precedes(&["function", "procedure", "on"]) => {
                self.flags |= Flags::UNKNOWN
            }
            (Kind::Word, word) if opens() && !assigned() => match word {
                b"copy"
                    if self.may_look_far()
                        && pairs(ahead.clone()).any(|(first, second)| first.is("to") && second.is("stdout")) => {}
                b"copy" => (self.writes, self.inserts) = (true, true),
                b"truncate" => (self.writes, self.flags) = (true, self.flags | Flags::OPAQUE),
                b"call" => self.calls = true,
                b"listen" | b"load" => self.flags |= Flags::KEEPS_STATE,
                b"reassign" => self.flags |= Flags::OPAQUE | Flags::REASSIGNS,
                _ if token.is_any(DEFINING_WORDS) => self.flags |= Flags::OPAQUE,
                b"explain" if !self.may_look_far() || ahead.clone().any(|later| later.is("create")) => {
                    self.flags |= Flags::OPAQUE
                }
                _ if form == Form::Statement => {}
                b"commit" | b"rollback" => self.flags |= Flags::COMMITS,
                b"set" if precedes(&["local", "constraints", "transaction"]) => {
                    self.flags |= Flags::IMPURE | Flags::NAMES_SETTING
                }
                _ if token.is_any(NODE_BOUND_WORDS) => self.flags |= Flags::IMPURE,
                b"set" | b"reset" => self.flags |= Flags::KEEPS_STATE,
                b"do" | b"prepare" | b"deallocate" | b"discard" => self.flags |= Flags::UNKNOWN | Flags::COMMITS,
                _ => {}
            },
            _ => {}
        }
        if token.kind == Kind::Word && matches!(&*name, b"update" | b"into" | b"delete") {
            let mut rest = ahead.clone().take(8).skip_while(|next| next.is_any(&["from", "only", "pg_catalog", "."]));
            // The planner's estimates are each node's own.
            let target = rest.next().filter(|_| {
                !rest.nth(1).is_some_and(|column| column.is_any(&["reltuples", "relpages", "relallvisible"]))
            });
            self.references.extend(target.map(|target| Reference::new(Use::Target, &target.value())));
        }
        self.references.push(Reference::new(Use::Mention, &name));
    }

    fn may_look_far(&mut self) -> bool {
        self.far_looks = self.far_looks.saturating_add(1);
        self.far_looks <= FAR_LOOKS_MAX
    }

    /// `nextval('name')` names its sequence. Any other argument could be any sequence.
    fn draw(&mut self, mut ahead: Lexer) {
        self.flags |= Flags::WRITES;
        match (ahead.next(), ahead.next(), ahead.next()) {
            (Some(open), Some(argument), Some(after))
                if open.is("(") && argument.kind == Kind::String && after.is_any(&[")", ":"]) =>
            {
                let name = argument.value();
                match Lexer::new(&name, Dialect::default()).last() {
                    Some(last) if last.is_name() && name.is_ascii() => {
                        self.references.push(Reference::new(Use::Draw, &last.value()))
                    }
                    _ => self.flags |= Flags::OPAQUE,
                }
            }
            _ => self.flags |= Flags::OPAQUE,
        }
    }

    /// Takes in what the body of a DO block shows.
    pub fn include(&mut self, body: Mentions) {
        self.flags |= body.flags;
        self.references.extend(body.references);
        self.calls |= body.calls;
        self.writes |= body.writes;
        self.inserts |= body.inserts;
    }

    /// Every name, once for each way in which the text may use it.
    pub fn references(&self) -> impl Iterator<Item = Reference> {
        let also = |is_wanted: bool, usage| {
            let mentioned = if is_wanted { self.references.as_slice() } else { &[] }
                .iter()
                .filter(|reference| reference.0 == Use::Mention);
            mentioned.map(move |reference| Reference(usage, reference.1))
        };
        self.references.iter().copied().chain(also(self.writes, Use::Write)).chain(also(self.inserts, Use::Insert))
    }
}

/// What ties a statement with this name in it to one node, or to one backend.
fn placement(name: &[u8], mut ahead: Lexer) -> Flags {
    match name {
        b"pg_catalog" => Flags::empty(),
        b"pg_prepared_statements" | b"pg_prepared_statement" => Flags::LOCAL | Flags::SEES_STATEMENTS,
        [b'p', b'g', b'_', ..] | b"information_schema" | b"lockstep" | b"tablesample" => Flags::LOCAL,
        b"ctid" | b"tableoid" | b"xmin" | b"xmax" | b"cmin" | b"cmax" => Flags::LOCAL,
        b"regclass" | b"regtype" | b"regproc" | b"regprocedure" | b"regoper" | b"regoperator" | b"regrole"
        | b"regnamespace" | b"regcollation" => Flags::LOCAL,
        b"now" | b"age" if ahead.next().is_some_and(|next| next.is("(")) => Flags::READS_CLOCK,
        b"current_timestamp"
        | b"current_date"
        | b"current_time"
        | b"localtimestamp"
        | b"localtime"
        | b"transaction_timestamp" => Flags::READS_CLOCK,
        b"currval" | b"lastval" => Flags::IMPURE | Flags::RECALLS,
        b"set_config" => Flags::IMPURE | Flags::NAMES_SETTING,
        // Only an application's own settings, which have a dot, are sure to be the same everywhere.
        b"current_setting" if !ahead.nth(1).is_some_and(|name| name.is_string() && name.text.contains(&b'.')) => {
            Flags::LOCAL
        }
        _ => Flags::empty(),
    }
}

/// Neighbouring tokens, up to the end of the statement.
fn pairs<'a>(lexer: Lexer<'a>) -> impl Iterator<Item = (Token<'a>, Token<'a>)> {
    lexer.clone().zip(lexer.skip(1)).take_while(|(first, _)| !first.is(";"))
}

/// Whether the arguments of `set_config` end in a plain `true`.
fn sets_locally(arguments: Lexer) -> bool {
    /// Looking no further keeps nested calls from costing quadratic time.
    const TOKENS_MAX: usize = 200;
    let (mut depth, mut local, mut after_comma) = (0, false, false);
    for token in arguments.take(TOKENS_MAX) {
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
        if depth <= 0 {
            return local;
        }
        local = after_comma && token.is("true");
        after_comma = token.is(",");
    }
    false
}

/// One fact about a database: using a name in some way has these effects, and runs this text.
pub struct Fact {
    pub subject: Reference,
    pub effects: Effects,
    pub runs: Mentions,
    /// The text runs at the commit.
    pub deferred: bool,
}

/// The effects of every name in one database.
#[derive(Debug, Default)]
pub struct Catalog(FxHashMap<Reference, Effects>);

impl Catalog {
    pub fn new(mut facts: Vec<Fact>) -> Catalog {
        let catalog = Catalog::spread(&facts);
        let mut defers = false;
        for fact in facts.iter_mut().filter(|fact| fact.deferred) {
            let effects = catalog.effects(fact.runs.references());
            if effects.flags.contains(Flags::UNTRACED) || !effects.sequences.is_empty() {
                fact.effects.flags |= Flags::DEFERS;
                defers = true;
            }
        }
        if defers { Catalog::spread(&facts) } else { catalog }
    }

    /// Spreads each fact's effects to everything that leads to it.
    fn spread(facts: &[Fact]) -> Catalog {
        let mut effects: FxHashMap<Reference, Effects> = FxHashMap::default();
        let mut users: FxHashMap<Reference, Vec<Reference>> = FxHashMap::default();
        for fact in facts {
            let own = effects.entry(fact.subject).or_default();
            own.absorb(&fact.effects);
            own.absorb(&fact.runs.flags.into());
        }
        for fact in facts {
            for used in fact.runs.references().filter(|used| effects.contains_key(used)) {
                users.entry(used).or_default().push(fact.subject);
            }
        }
        let mut changed: Vec<Reference> = effects.keys().copied().collect();
        while let Some(used) = changed.pop() {
            let spread = effects[&used].clone();
            for user in users.get(&used).into_iter().flatten() {
                if effects.get_mut(user).expect("every user is the subject of a fact").absorb(&spread) {
                    changed.push(*user);
                }
            }
        }
        effects.retain(|_, effects| *effects != Effects::default());
        Catalog(effects)
    }

    /// Even an empty database has built-in functions, so only a catalog that was never read is empty.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn effects(&self, references: impl Iterator<Item = Reference>) -> Effects {
        let mut effects = Effects::default();
        references
            .chain([Reference::ambient()])
            .filter_map(|reference| self.0.get(&reference))
            .for_each(|found| _ = effects.absorb(found));
        effects
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fact(usage: Use, name: &str, sequences: &[u32], runs: &str) -> Fact {
        let effects = Effects { flags: Flags::empty(), sequences: sequences.into() };
        Fact {
            subject: Reference::new(usage, name.as_bytes()),
            effects,
            runs: Mentions::of(runs.as_bytes(), Dialect::default(), Form::Body),
            deferred: false,
        }
    }

    fn effects(text: &str) -> Effects {
        let catalog = Catalog::new(vec![
            fact(Use::Draw, "orders_id", &[1], ""),
            fact(Use::Draw, "Audit id", &[2], ""),
            fact(Use::Insert, "orders", &[], "nextval('orders_id'::regclass), gen_random_uuid()"),
            fact(Use::Insert, "audit", &[], "nextval('public.\"Audit id\"'::regclass)"),
            fact(Use::Write, "orders", &[], "touch"),
            fact(Use::Write, "users", &[], "log_it"),
            fact(Use::Mention, "touch", &[], "begin new.comment := now(); return new; end"),
            fact(Use::Mention, "log_it", &[], "begin insert into audit values (new.id); perform log_it(); end"),
            fact(Use::Mention, "dynamic", &[], "begin execute q; end"),
            Fact { deferred: true, ..fact(Use::Write, "ledger", &[], "touch") },
            Fact { deferred: true, ..fact(Use::Write, "late", &[], "log_it") },
            fact(Use::Mention, "recent", &[], "select * from orders"),
        ]);
        let mentions = Mentions::of(text.as_bytes(), Dialect::default(), Form::Statement);
        let mut effects = catalog.effects(mentions.references());
        effects.absorb(&mentions.flags.into());
        effects
    }

    #[test]
    fn an_everyday_schema_is_plain() {
        assert_eq!(effects("select * from recent join orders using (id)"), Effects::default());
        assert_eq!(effects("update orders set x = 1"), (Flags::WRITES | Flags::READS_CLOCK).into());
        assert_eq!(
            effects("INSERT INTO Orders (x) VALUES (1)"),
            Effects { flags: Flags::WRITES | Flags::LOCAL | Flags::READS_CLOCK, sequences: vec![1] }
        );
    }

    #[test]
    fn effects_reach_through_triggers_and_recursion() {
        assert_eq!(effects("delete from users"), Effects { flags: Flags::WRITES | Flags::LOCAL, sequences: vec![2] });
        assert_eq!(effects("select t.dynamic from t").flags, Flags::UNKNOWN);
        assert!(effects("delete from late").flags.contains(Flags::DEFERS));
        assert_eq!(effects("delete from ledger"), (Flags::WRITES | Flags::READS_CLOCK).into());
    }

    #[test]
    fn what_the_text_hides_is_opaque() {
        for text in [
            "select nextval($1)",
            "select nextval('orders' || '_id')",
            "select U&\"d\\0061\"()",
            "select 1 into t",
            "truncate t",
        ] {
            assert!(effects(text).flags.contains(Flags::OPAQUE), "{text}");
        }
    }

    #[test]
    fn what_differs_between_nodes_is_local() {
        for (text, is_local) in [
            ("select pg_catalog.count(*), version from orders", false),
            ("select current_setting('app.tenant')", false),
            ("select current_setting('port')", true),
            ("select xmin from orders", true),
            ("select * from pg_class", true),
            ("select 'orders'::regclass::int", true),
        ] {
            assert_eq!(effects(text).flags.contains(Flags::LOCAL), is_local, "{text}");
        }
    }

    #[test]
    fn only_state_that_outlives_the_transaction_counts() {
        for (text, keeps) in [
            ("select set_config('a.b', f(1, true), true)", false),
            ("select set_config('a.b', 'c', not true)", true),
            ("create temp table t (a int) on commit drop", false),
            ("create temp table t (a int)", true),
            ("select temp from weather", false),
            ("declare c cursor with hold for select 1", true),
            ("listen x", true),
        ] {
            assert_eq!(effects(text).flags.contains(Flags::KEEPS_STATE), keeps, "{text}");
        }
    }
}
