//! The commit gate: how far into the journal a commit may be acknowledged.
//!
//! It is a state machine without sockets or clocks. Its one rule is that a mark never passes a
//! record that the journal has not flushed, or that a node with a duty to hold it lacks. A duty is
//! lifted only after the member list durably says so, and is imposed before it does.

use std::collections::BTreeMap;

use crate::position::Index;

/// What commits wait for a node to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Duty {
    /// Nothing waits for it.
    #[default]
    None,
    /// DDL and bulk work wait for it.
    Lagging,
    /// Every commit waits for it.
    Follower,
    /// It has every commit by having made it. DDL waits for its name log.
    Lead,
}

/// How far each kind of waiter is released.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    /// No failover can lose it. It is flushed in the journal, and where a standby could take over
    /// without that, it is on every active node.
    pub journaled: Index,
    /// Also durable on every active node.
    pub active: Index,
    /// Also on every lagging node, and in the lead's name log.
    pub everywhere: Index,
    /// Also in every active node's stored position, so the lead's slots may forget it.
    pub recorded: Index,
    /// Too few nodes are active, and `active` stands still.
    pub short: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Place {
    duty: Duty,
    applied: Index,
    recorded: Index,
}

#[derive(Debug)]
pub struct Gate {
    min_active: usize,
    has_standbys: bool,
    flushed: Index,
    places: BTreeMap<String, Place>,
    marks: Marks,
}

impl Gate {
    pub fn new(min_active: usize, has_standbys: bool, flushed: Index) -> Gate {
        Gate {
            min_active,
            has_standbys,
            flushed,
            places: BTreeMap::new(),
            marks: Marks { short: true, ..Marks::default() },
        }
    }

    pub fn marks(&self) -> Marks {
        self.marks
    }

    pub fn applied_by(&self, node: &str) -> Index {
        self.places.get(node).map_or(0, |place| place.applied)
    }

    /// The last index that no node with a duty still needs from the journal.
    pub fn needed_after(&self) -> Index {
        self.places.values().filter(|place| place.duty != Duty::None).map(|place| place.recorded).min().unwrap_or(0)
    }

    /// The followers that keep the record at `index` from being acknowledged, furthest behind first.
    pub fn holding_up(&self, index: Index) -> Vec<String> {
        let mut behind: Vec<_> =
            self.places.iter().filter(|(_, place)| place.duty == Duty::Follower && place.applied < index).collect();
        behind.sort_by_key(|(_, place)| place.applied);
        behind.into_iter().map(|(name, _)| name.clone()).collect()
    }

    pub fn flushed(&mut self, index: Index) {
        self.flushed = index;
        self.settle();
    }

    pub fn progressed(&mut self, node: &str, applied: Index, recorded: Index) {
        if let Some(place) = self.places.get_mut(node) {
            (place.applied, place.recorded) = (applied, recorded);
            self.settle();
        }
    }

    /// Gives nodes their duties all at once, so that no mark moves in between.
    pub fn assign<'a>(&mut self, duties: impl IntoIterator<Item = (&'a str, Duty)>) {
        let mut before = std::mem::take(&mut self.places);
        self.places = duties
            .into_iter()
            .map(|(node, duty)| (node.into(), Place { duty, ..before.remove(node).unwrap_or_default() }))
            .collect();
        self.settle();
    }

    fn settle(&mut self) {
        let least = |wanted: fn(Duty) -> bool, index: fn(&Place) -> Index| {
            self.places.values().filter(|place| wanted(place.duty)).map(index).fold(self.flushed, Index::min)
        };
        let is_active = |duty| matches!(duty, Duty::Lead | Duty::Follower);
        let active = least(|duty| duty == Duty::Follower, |place| place.applied);
        let everywhere = least(|duty| duty != Duty::None, |place| place.applied);
        let recorded = least(is_active, |place| place.recorded);

        let marks = &mut self.marks;
        marks.journaled = if self.has_standbys { marks.journaled.max(active) } else { self.flushed };
        marks.short = self.places.values().filter(|place| is_active(place.duty)).count() < self.min_active;
        if !marks.short {
            marks.active = marks.active.max(active);
            marks.everywhere = marks.everywhere.max(everywhere);
        }
        marks.recorded = recorded;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gate(min_active: usize, b: Duty, c: Duty) -> Gate {
        let mut gate = Gate::new(min_active, false, 0);
        gate.assign([("a", Duty::Lead), ("b", b), ("c", c)]);
        gate.flushed(9);
        gate.progressed("a", 8, 1);
        gate.progressed("b", 5, 5);
        gate.progressed("c", 3, 3);
        gate
    }

    #[test]
    fn each_mark_waits_for_exactly_the_nodes_whose_duty_it_is() {
        use Duty::{Follower, Lagging, None};
        for (b, c, active, everywhere) in [
            (Follower, Follower, 3, 3),
            (Follower, Lagging, 5, 3),
            (Follower, None, 5, 5),
            (Lagging, None, 9, 5),
            (None, None, 9, 8),
        ] {
            assert_eq!(gate(1, b, c).marks(), Marks { journaled: 9, active, everywhere, recorded: 1, short: false });
        }
    }

    #[test]
    fn with_standbys_nothing_is_safe_to_see_before_the_followers_have_it() {
        let mut gate = Gate::new(1, true, 9);
        gate.assign([("a", Duty::Lead), ("b", Duty::Follower), ("c", Duty::Lagging)]);
        gate.progressed("b", 5, 5);
        assert_eq!(gate.marks().journaled, 5);
    }

    #[test]
    fn nothing_is_acknowledged_on_too_few_nodes() {
        let marks = gate(3, Duty::Follower, Duty::Lagging).marks();
        assert!(marks.short && marks.active == 0);
    }

    #[test]
    fn the_follower_furthest_behind_is_blamed_first() {
        assert_eq!(gate(1, Duty::Follower, Duty::Follower).holding_up(6), ["c", "b"]);
        assert_eq!(gate(1, Duty::Follower, Duty::Follower).holding_up(5), ["c"]);
    }
}
