//! The named strategies, and the choice that `auto` makes among them.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, ensure};

use super::{Component, Job, Provenance, Result, components, image};
use crate::config::{self, Tuning};

const BUILT_IN: [(&str, &[&str]); 5] = [
    ("replay", &["checkpointing", "duplicates", "replay"]),
    ("differential", &["diff", "replay"]),
    ("full", &["wipe", "diff", "replay"]),
    ("rollback", &["image", "replay"]),
    ("passive", &["admission"]),
];

/// An ordered list of components, with its own settings.
#[derive(Clone)]
pub struct Strategy {
    name: String,
    components: Vec<Arc<dyn Component>>,
    pub(super) tuning: Tuning,
}

/// The components and strategies that a proxy knows.
#[derive(Clone)]
pub struct Catalogue {
    components: Vec<Arc<dyn Component>>,
    lists: BTreeMap<String, Vec<String>>,
}

impl Strategy {
    /// What admins call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether any of its components would have work to do. It changes nothing.
    pub async fn needs_recovery(&self, job: &Job) -> Result<bool> {
        let mut is_needed = false;
        for component in &self.components {
            job.enter(self, component.name());
            is_needed |= component.needs_recovery(job).await?;
        }
        Ok(is_needed)
    }

    /// Runs the recovery side of each component in turn.
    pub async fn recover(&self, job: &Job) -> Result {
        for component in &self.components {
            job.enter(self, component.name());
            component.recover(job).await?;
        }
        Ok(())
    }
}

impl Default for Catalogue {
    /// The built-in ones.
    fn default() -> Catalogue {
        let components: Vec<Arc<dyn Component>> = vec![
            Arc::new(components::Checkpointing),
            Arc::new(components::Duplicates),
            Arc::new(components::Replay),
            Arc::new(components::Diff),
            Arc::new(components::Wipe),
            Arc::new(components::Admission),
            Arc::new(image::Image),
        ];
        BUILT_IN.iter().fold(Catalogue { components, lists: BTreeMap::new() }, |catalogue, (name, list)| {
            catalogue.with_strategy(name, list)
        })
    }
}

impl Catalogue {
    /// Adds a component, in place of any with the same name.
    pub fn with_component(mut self, component: impl Component + 'static) -> Catalogue {
        self.components.retain(|other| other.name() != component.name());
        self.components.push(Arc::new(component));
        self
    }

    /// Adds a strategy, in place of any with the same name.
    pub fn with_strategy(mut self, name: &str, components: &[&str]) -> Catalogue {
        self.lists.insert(name.into(), components.iter().map(|&component| component.into()).collect());
        self
    }

    pub(super) fn components(&self) -> impl Iterator<Item = &Arc<dyn Component>> {
        self.components.iter()
    }

    /// A strategy, as the configuration defines or tunes it.
    pub(crate) fn strategy(&self, name: &str, settings: &config::Recovery) -> Result<Strategy> {
        let own = settings.strategies.get(name);
        let known =
            || self.lists.keys().chain(settings.strategies.keys()).map(String::as_str).collect::<Vec<_>>().join(", ");
        let list = own.and_then(|own| own.components.as_ref()).or(self.lists.get(name));
        let list = list.with_context(|| format!("there is no strategy \"{name}\": use auto, or one of {}", known()))?;
        ensure!(
            !list.is_empty() && name != "auto",
            "the strategy \"{name}\" needs a name of its own and at least one component"
        );
        let find = |wanted: &String| {
            let found = self.components.iter().find(|component| component.name() == wanted).cloned();
            found.with_context(|| {
                format!("the strategy \"{name}\" names the component \"{wanted}\", which does not exist")
            })
        };
        Ok(Strategy {
            name: name.into(),
            components: list.iter().map(find).collect::<Result<_>>()?,
            tuning: settings.tuning(own),
        })
    }
}

/// What `auto` goes by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Facts {
    pub provenance: Provenance,
    /// Something other than the proxy may have written to it, or it is known to differ.
    pub is_suspect: bool,
    pub force: bool,
}

/// The sound strategies for a node, cheapest first. Each is tried if the one before has failed.
pub(crate) fn auto(facts: Facts) -> &'static [&'static str] {
    match facts {
        Facts { provenance: Provenance::Member, is_suspect: false, .. } => &["replay", "differential"],
        Facts { provenance: Provenance::Member, .. } => &["differential"],
        Facts { provenance: Provenance::Blank, .. } => &["full"],
        Facts { provenance: Provenance::Foreign, force: true, .. } => &["differential"],
        Facts { provenance: Provenance::Foreign, .. } => &["passive"],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_never_trusts_a_suspect_and_never_overwrites_a_stranger_unasked() {
        for provenance in [Provenance::Member, Provenance::Blank, Provenance::Foreign] {
            for (is_suspect, force) in [(false, false), (false, true), (true, false), (true, true)] {
                let chosen = auto(Facts { provenance, is_suspect, force });
                assert_eq!(chosen[0] == "replay", provenance == Provenance::Member && !is_suspect);
                assert_eq!(chosen == ["passive"], provenance == Provenance::Foreign && !force);
                assert!(chosen.iter().all(|name| Catalogue::default().strategy(name, &Default::default()).is_ok()));
            }
        }
    }
}
