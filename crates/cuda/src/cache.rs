//! Keeps compiled kernels in the user's cache folder. An entry is named by a hash of all that went into
//! it and starts with a hash of its contents, so a stale or damaged one is never used.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use sha2::{Digest, Sha256};

pub(crate) struct Cache {
    folder: PathBuf,
    name: String,
}

impl Cache {
    /// The entry made from `inputs`, or `None` if the user has no cache folder.
    pub(crate) fn for_user<'a>(inputs: impl Iterator<Item = &'a str>) -> Option<Self> {
        let absolute =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let home = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?;
        Some(Self::within(home.join("allring"), inputs))
    }

    fn within<'a>(folder: PathBuf, inputs: impl Iterator<Item = &'a str>) -> Self {
        let hash = inputs
            .fold(Sha256::new(), |hash, input| hash.chain_update(Sha256::digest(input)))
            .finalize();
        let hex: String = hash[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        Self { folder, name: format!("kernels-v1-{hex}") }
    }

    /// Code that another user could have written is not run.
    pub(crate) fn read(&self) -> Option<Vec<u8>> {
        let mut file = File::open(self.folder.join(&self.name)).ok()?;
        let ours = file.metadata().is_ok_and(|found| {
            found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o22 == 0
        });
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok().filter(|_| ours)?;
        let (hash, image) = bytes.split_at_checked(32)?;
        (Sha256::digest(image)[..] == *hash).then(|| image.to_vec())
    }

    /// The entry appears whole or not at all, however many processes write it at once.
    pub(crate) fn write(&self, image: &[u8]) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&[&Sha256::digest(image)[..], image].concat())?;
        file.persist(self.folder.join(&self.name))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn concurrent_writers_leave_one_whole_entry_and_damage_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let entry = |source| Cache::within(folder.path().join("new"), [source].into_iter());
        let image = vec![7; 1 << 20];
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    entry("a").write(&image).unwrap();
                    assert_eq!(entry("a").read().as_ref(), Some(&image));
                });
            }
        });
        assert_eq!(folder.path().join("new").read_dir().unwrap().count(), 1);
        assert_eq!(entry("b").read(), None);
        let file =
            File::options().write(true).open(entry("a").folder.join(entry("a").name)).unwrap();
        file.set_len(1000).unwrap();
        assert_eq!(entry("a").read(), None);
    }
}
