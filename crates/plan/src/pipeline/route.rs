//! How one slice of an all-reduce crosses the network: which host works out each node of the fixed
//! order, and who passes the result to whom.

use std::ops::Range;

use crate::{Rank, Topology, order};

/// An index into [`Topology::hosts`].
pub(super) type Host = usize;

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub ranks: Range<Rank>,
    pub origin: Origin,
    /// The size of its value on the wire, in elements.
    pub weight: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Origin {
    /// A maximal subtree of this host.
    Part(Host),
    /// The indices of two earlier nodes.
    Join([usize; 2]),
}

/// The fixed order, down to the subtrees that lie within one host. The root is last.
pub(super) fn nodes(topology: &Topology, widening: usize) -> Vec<Node> {
    fn add(nodes: &mut Vec<Node>, ranks: Range<Rank>, topology: &Topology, wide: usize) -> usize {
        let host = topology.host_of(ranks.start);
        let origin = if ranks.clone().all(|rank| topology.host_of(rank) == host) {
            Origin::Part(host)
        } else {
            let middle = ranks.start + (1 << (order::levels(ranks.len()) - 1));
            let halves = [ranks.start..middle, middle..ranks.end];
            Origin::Join(halves.map(|half| add(nodes, half, topology, wide)))
        };
        let weight = if ranks.len() == 1 || ranks.len() == topology.size() { 1 } else { wide };
        nodes.push(Node { ranks, origin, weight });
        nodes.len() - 1
    }
    let mut nodes = Vec::new();
    add(&mut nodes, 0..topology.size(), topology, widening);
    nodes
}

#[derive(Clone)]
pub(super) struct Route {
    /// Where each node is worked out. The root's host is the *owner*.
    pub sites: Vec<Host>,
    /// Who gives each host the result: the owner, or a host that has it from the owner.
    pub informers: Vec<Host>,
}

/// A node's value going from one host to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Transfer {
    pub node: usize,
    pub from: Host,
    pub to: Host,
}

impl Route {
    /// Every part goes straight to `owner`, and the result straight back.
    pub(super) fn direct(nodes: &[Node], hosts: usize, owner: Host) -> Self {
        let site = |node: &Node| match node.origin {
            Origin::Part(host) => host,
            Origin::Join(_) => owner,
        };
        Self { sites: nodes.iter().map(site).collect(), informers: vec![owner; hosts] }
    }

    /// The transfers that lead up to the root.
    pub(super) fn reducing(&self, nodes: &[Node]) -> impl Iterator<Item = Transfer> {
        let joins = nodes.iter().zip(&self.sites).filter_map(|(node, &to)| match node.origin {
            Origin::Join(halves) => {
                Some(halves.map(|node| Transfer { node, from: self.sites[node], to }))
            }
            Origin::Part(_) => None,
        });
        joins.flatten().filter(|transfer| transfer.from != transfer.to)
    }

    /// The transfers of the result.
    pub(super) fn informing(&self) -> impl Iterator<Item = Transfer> {
        let node = self.sites.len() - 1;
        let all = self.informers.iter().enumerate();
        all.map(move |(to, &from)| Transfer { node, from, to }).filter(|t| t.from != t.to)
    }
}
