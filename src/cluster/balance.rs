//! Chooses the node for a read. It is a pure function of the weights, the loads and a counter.

use std::cmp::Reverse;

use crate::config::Balancer;

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub weight: u16,
    /// Its open transactions.
    pub load: usize,
}

/// The place of the chosen one among the candidates, of which the first wins a tie of `simple`.
/// `turn` counts the choices so far.
pub fn choose(balancer: Balancer, candidates: &[Candidate], turn: usize) -> Option<usize> {
    let is_last_resort = candidates.iter().all(|candidate| candidate.weight == 0);
    let weight = |at: usize| usize::from(candidates[at].weight) + usize::from(is_last_resort);
    let total: usize = (0..candidates.len()).map(weight).sum();
    let owner_of = |mut share: usize| {
        (0..candidates.len()).find(|&at| share.checked_sub(weight(at)).map(|rest| share = rest).is_none())
    };
    match balancer {
        _ if total == 0 => None,
        Balancer::RoundRobin => owner_of(turn % total),
        Balancer::Random => owner_of(rand::random_range(0..total)),
        Balancer::Simple => (0..candidates.len()).min_by_key(|&at| Reverse(weight(at))),
        // Among nodes that are equally busy, such as idle ones, the weights still give the shares.
        Balancer::Load => {
            let first = owner_of(turn % total)?;
            let in_turn = (first..candidates.len()).chain(0..first).filter(|&at| weight(at) > 0);
            in_turn.min_by(|&a, &b| (candidates[a].load * weight(b)).cmp(&(candidates[b].load * weight(a))))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(balancer: Balancer, nodes: [(u16, usize); 3]) -> [usize; 3] {
        let (candidates, mut shares) = (nodes.map(|(weight, load)| Candidate { weight, load }), [0; 3]);
        (0..600).for_each(|turn| shares[choose(balancer, &candidates, turn).unwrap()] += 1);
        shares
    }

    #[test]
    fn each_balancer_gives_the_shares_that_it_is_named_for() {
        for (balancer, nodes, expected) in [
            (Balancer::RoundRobin, [(1, 9), (2, 0), (3, 0)], [100, 200, 300]),
            (Balancer::Simple, [(1, 0), (3, 9), (3, 0)], [0, 600, 0]),
            (Balancer::Load, [(1, 0), (2, 0), (3, 0)], [100, 200, 300]),
            (Balancer::Load, [(1, 2), (4, 7), (1, 3)], [0, 600, 0]),
        ] {
            assert_eq!(shares(balancer, nodes), expected, "{balancer:?}");
        }
        let [rare, never, often] = shares(Balancer::Random, [(1, 0), (0, 0), (5, 0)]);
        assert!(never == 0 && 0 < rare && rare < often);
    }

    #[test]
    fn a_node_without_weight_is_the_last_resort() {
        for balancer in [Balancer::Load, Balancer::RoundRobin, Balancer::Random, Balancer::Simple] {
            assert_eq!(shares(balancer, [(0, 0), (1, 99), (0, 0)]), [0, 600, 0]);
            assert_eq!(choose(balancer, &[Candidate { weight: 0, load: 0 }], 7), Some(0));
            assert_eq!(choose(balancer, &[], 7), None);
        }
    }
}
