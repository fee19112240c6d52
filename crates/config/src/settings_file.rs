//! Reads one of Towpath's own settings files, and keeps what is needed to point a problem at one of its lines.

use serde::de::DeserializeOwned;

use crate::view::{View, child};
use towpath_core::problem::{Location, Problem, Result};
use towpath_core::yaml::{File, Node, UnknownKeys};

/// The parsed value of a settings file, together with its YAML for locating problems.
pub struct Settings<T> {
    pub value: T,
    source: Option<(File, Node)>,
    path: String,
}

impl<T> Settings<T> {
    pub fn absent(path: String) -> Self
    where
        T: Default,
    {
        Self { value: T::default(), source: None, path }
    }

    /// Returns whether the key is written in the file, even with no value.
    pub fn has(&self, key: &str) -> bool {
        self.source.as_ref().is_some_and(|(_, root)| root.get(key).is_some())
    }

    /// Refuses a key that is written with no value, as a template leaves it when its variable is not set. Taking that
    /// for an absent key would remove or move what runs.
    pub fn refuse_empty(&self, keys: &[&str], hint: &str) -> Result<()> {
        let Some((file, root)) = &self.source else { return Ok(()) };
        let mut parent = root;
        let mut entry = None;
        for key in keys {
            entry = parent.entries().iter().find(|(name, _)| name.as_typed() == Some(key));
            let Some((_, value)) = entry else { return Ok(()) };
            parent = value;
        }
        match entry {
            Some((name, value)) if value.as_typed().is_none_or(|text| text.trim().is_empty()) => {
                Err(Problem::new(format!("`{}` has no value", keys.join("."))).at(file.locate(name)).hint(hint))
            }
            _ => Ok(()),
        }
    }

    pub fn locate(&self, keys: &[&str]) -> Location {
        self.source.as_ref().map_or_else(|| Location::file(&self.path), |(file, root)| file.locate(root.closest(keys)))
    }

    pub fn locate_item(&self, key: &str, index: usize) -> Location {
        let item = self.source.as_ref().and_then(|(file, root)| Some(file.locate(root.list(key).get(index)?)));
        item.unwrap_or_else(|| self.locate(&[key]))
    }
}

impl View<'_> {
    /// Reads `STEM.yaml` in a folder. An absent or empty file gives the defaults.
    pub fn settings<T: DeserializeOwned + Default>(
        &self,
        folder: &str,
        stem: &str,
    ) -> Result<Settings<T>, Vec<Problem>> {
        let path = format!("{folder}/{stem}.yaml");
        let file = self.yaml_file(folder, stem)?.map(|source| source.text()).transpose()?;
        if file.is_none() {
            self.refuse_misspelt(folder, &format!("{stem}.yaml"))?;
        }
        let Some(file) = file else { return Ok(Settings::absent(path)) };
        let Some(root) = file.document()? else { return Ok(Settings::absent(path)) };
        let mut problems = Vec::new();
        match file.read(&root, UnknownKeys::Refuse, &mut problems) {
            Some(value) if problems.is_empty() => Ok(Settings { value, source: Some((file, root)), path }),
            _ => Err(problems),
        }
    }

    /// Fails if the folder has a file whose name is nearly `wanted`. Without a settings file, a service is removed or
    /// moves to another cluster, so a misspelt name must not count as an absent file.
    fn refuse_misspelt(&self, folder: &str, wanted: &str) -> Result<()> {
        let is_near = |name: &str| {
            let name = name.to_lowercase();
            let name = name.strip_suffix(".txt").unwrap_or(&name).replace(".yml", ".yaml").replace(".json", ".yaml");
            name.ends_with(".yaml") && !name.starts_with('.') && strsim::osa_distance(&name, wanted) <= 1
        };
        let entries = self.folder(folder)?;
        match entries.iter().flat_map(|folder| folder.entries.keys()).find(|name| is_near(name)) {
            Some(name) => Err(Problem::new(format!("nothing reads this file, and there is no {wanted}"))
                .in_file(&child(folder, name))
                .hint(format!("rename it to {wanted}"))),
            None => Ok(()),
        }
    }
}
