//! Chooses a route for each slice so that the busiest link carries little.
//!
//! Slices start on direct routes. In turn each is taken off the links and put back on its cheapest
//! route, at prices that rise with a link's load. Floats are only added and multiplied, so
//! every rank finds the same routes.

use super::route::{Host, Node, Origin, Route};

/// One for each pass over the slices. Gentle prices lower the total traffic, and steep ones level it.
/// Taking turns gets out of routings that no single change improves.
const STEEPNESS: [u32; 7] = [1, 2, 1, 3, 1, 4, 4];

/// Slices × hosts × nodes, summed over the further attempts. This many take about 10 ms.
const MOST_EFFORT: usize = 25_000;

/// The elements that each host sends and receives, for one element in each slice.
#[derive(Clone)]
struct Loads {
    sent: Vec<usize>,
    received: Vec<usize>,
    /// A link's *strain* is its load, squared this many times.
    steepness: u32,
}

fn cheapest(hosts: impl Iterator<Item = Host>, cost: impl Fn(Host) -> f64) -> Host {
    hosts.min_by(|&one, &other| cost(one).total_cmp(&cost(other))).unwrap_or(0)
}

impl Loads {
    fn strain(&self, load: usize) -> f64 {
        (0..self.steepness).fold(load as f64, |power, _| power * power)
    }

    /// What one more element adds to a link's strain.
    fn price(&self, load: usize) -> f64 {
        self.strain(load + 1) - self.strain(load)
    }

    fn shift(&mut self, nodes: &[Node], route: &Route, by: fn(usize, usize) -> usize) {
        for transfer in route.reducing(nodes).chain(route.informing()) {
            for load in [&mut self.sent[transfer.from], &mut self.received[transfer.to]] {
                *load = by(*load, nodes[transfer.node].weight);
            }
        }
    }

    fn add(&mut self, nodes: &[Node], route: &Route) {
        self.shift(nodes, route, |load, weight| load + weight);
    }

    fn remove(&mut self, nodes: &[Node], route: &Route) {
        self.shift(nodes, route, |load, weight| load - weight);
    }

    fn links(&self) -> impl Iterator<Item = usize> {
        self.sent.iter().chain(&self.received).copied()
    }

    fn strain_with(&self, nodes: &[Node], route: &Route) -> f64 {
        let mut loads = self.clone();
        loads.add(nodes, route);
        loads.links().map(|load| self.strain(load)).sum()
    }

    /// For each node, and each host that may need its value, where it is best worked out.
    fn best_sites(&self, nodes: &[Node]) -> Vec<Vec<Host>> {
        let hosts = 0..self.sent.len();
        let (mut sites, mut costs) = (Vec::new(), Vec::<Vec<f64>>::new());
        for node in nodes {
            let making = |host: Host| match node.origin {
                Origin::Part(home) if home == host => 0.0,
                Origin::Part(_) => f64::INFINITY,
                Origin::Join([left, right]) => costs[left][host] + costs[right][host],
            };
            let exporting = |host| making(host) + node.weight as f64 * self.price(self.sent[host]);
            let exporter = cheapest(hosts.clone(), exporting);
            let best = |host| {
                let cost =
                    exporting(exporter) + node.weight as f64 * self.price(self.received[host]);
                if making(host) <= cost { (host, making(host)) } else { (exporter, cost) }
            };
            let (site, cost) = hosts.clone().map(best).unzip();
            sites.push(site);
            costs.push(cost);
        }
        sites
    }

    /// Lets the least busy hosts pass the result on.
    fn inform(&self, nodes: &[Node], route: &mut Route) {
        let (owner, mut sent) = (route.sites[nodes.len() - 1], self.sent.clone());
        route.reducing(nodes).for_each(|t| sent[t.from] += nodes[t.node].weight);
        let mut others: Vec<_> = (0..sent.len()).filter(|&host| host != owner).collect();
        others.sort_by_key(|&host| sent[host]);
        let mut able = vec![owner];
        for host in others {
            let informer = cheapest(able.iter().copied(), |host| self.price(sent[host]));
            route.informers[host] = informer;
            sent[informer] += 1;
            able.extend((informer == owner).then_some(host));
        }
    }

    /// For each owner, the direct route and the cheapest one at today's prices.
    fn candidates(&self, nodes: &[Node]) -> impl Iterator<Item = Route> {
        let (hosts, best_sites) = (self.sent.len(), self.best_sites(nodes));
        (0..hosts).flat_map(move |owner| {
            let direct = Route::direct(nodes, hosts, owner);
            let mut priced = direct.clone();
            for (index, node) in nodes.iter().enumerate().rev() {
                let Origin::Join(halves) = node.origin else { continue };
                for half in halves {
                    priced.sites[half] = best_sites[half][priced.sites[index]];
                }
            }
            [direct, priced].map(|mut route| {
                self.inform(nodes, &mut route);
                route
            })
        })
    }

    /// Replaces `route`, which is among the loads, if another strains the links less.
    fn improve(&mut self, nodes: &[Node], route: &mut Route) {
        self.remove(nodes, route);
        let mut least = self.strain_with(nodes, route);
        for candidate in self.candidates(nodes) {
            let strain = self.strain_with(nodes, &candidate);
            if strain < least {
                (*route, least) = (candidate, strain);
            }
        }
        self.add(nodes, route);
    }
}

pub(super) struct Routing {
    /// One for each slice.
    pub routes: Vec<Route>,
    /// What the busiest link carries, over the size of the buffer.
    pub busiest: f64,
}

impl Routing {
    /// The best over as many numbers of slices as there is time for. Ties go to fewer.
    pub(super) fn new(nodes: &[Node], hosts: usize) -> Self {
        let mut best = Self::with_slices(nodes, hosts, hosts);
        let mut effort = 0;
        for slices in (hosts + 1..=4 * hosts).rev() {
            effort += slices * hosts * nodes.len();
            if effort > MOST_EFFORT {
                break;
            }
            let other = Self::with_slices(nodes, hosts, slices);
            if (other.busiest, slices) < (best.busiest, best.routes.len()) {
                best = other;
            }
        }
        best
    }

    fn with_slices(nodes: &[Node], hosts: usize, slices: usize) -> Self {
        let direct = |slice| Route::direct(nodes, hosts, slice % hosts);
        let mut routes: Vec<_> = (0..slices).map(direct).collect();
        let mut loads = Loads { sent: vec![0; hosts], received: vec![0; hosts], steepness: 0 };
        routes.iter().for_each(|route| loads.add(nodes, route));
        let busiest = |loads: &Loads| loads.links().max().unwrap_or(0) as f64 / slices as f64;
        let mut best = Self { routes: routes.clone(), busiest: busiest(&loads) };
        for steepness in STEEPNESS {
            loads.steepness = steepness;
            routes.iter_mut().for_each(|route| loads.improve(nodes, route));
            if busiest(&loads) < best.busiest {
                best = Self { routes: routes.clone(), busiest: busiest(&loads) };
            }
        }
        best
    }
}
