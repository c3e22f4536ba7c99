//! The loader's cache, checked against the real `ldconfig`.

use std::process::Command;

use gpushim_core::loader_cache::{Entry, LoaderCache};
use proptest::prelude::*;

/// The lines of `ldconfig -p` that name a library.
fn listed(cache: &[u8]) -> anyhow::Result<Vec<String>> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, cache)?;
    let output = Command::new("/sbin/ldconfig").args(["-p", "-C"]).arg(file.path()).output()?;
    Ok(String::from_utf8(output.stdout)?
        .lines()
        .filter(|line| line.contains("=>"))
        .map(String::from)
        .collect())
}

/// The cache that `ldconfig` makes of a root with these libraries.
fn made_by_ldconfig(format: &str, libraries: &[&str]) -> anyhow::Result<Vec<u8>> {
    let root = tempfile::TempDir::new()?;
    std::fs::create_dir(root.path().join("etc"))?;
    std::fs::write(root.path().join("etc/ld.so.conf"), "/libs")?;
    for library in libraries {
        let path = root.path().join("libs").join(library);
        std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-nostdlib", "-x", "c", "/dev/null", "-o"]).arg(path).status()?;
    }
    Command::new("/sbin/ldconfig").args(["-c", format, "-r"]).arg(root.path()).status()?;
    Ok(std::fs::read(root.path().join("etc/ld.so.cache"))?)
}

#[test]
fn ldconfig_reads_our_copy_of_its_own_cache_alike_in_either_format() -> anyhow::Result<()> {
    let plain =
        ["liba.so", "liba.so.9", "liba.so.10", "liba2.so", "liba-b.so", "libZ.so", "libab.so"];
    let tuned = [&plain[..], &["glibc-hwcaps/x86-64-v3/liba.so.9"]].concat();
    for (format, libraries) in [("compat", &plain[..]), ("new", &tuned)] {
        let original = made_by_ldconfig(format, libraries)?;
        let mut cache = LoaderCache::parse(&original).unwrap();
        assert_eq!(cache.entries.len(), libraries.len());
        // Out of order, to see that ours is the loader's.
        cache.entries.sort_by_key(|entry| entry.name);
        cache.prefer([]);
        assert_eq!(listed(&cache.to_bytes())?, listed(&original)?);
    }
    Ok(())
}

fn cache_of(paths: &[String]) -> LoaderCache<'_> {
    let mut cache = LoaderCache::default();
    cache.prefer(paths.iter().map(|path| Entry::native(&path.as_bytes()[3..], path.as_bytes())));
    cache
}

proptest! {
    #[test]
    fn a_preferred_entry_comes_first_and_the_rest_stay(
        paths in prop::collection::vec("/[ab]/lib[a-c]{0,2}\\.so\\.[1-9][0-9]?", 1..30),
        chosen in any::<prop::sample::Index>(),
    ) {
        let ours = Entry::native(&chosen.get(&paths).as_bytes()[3..], b"/ours");
        let mut cache = cache_of(&paths);
        cache.prefer([ours]);
        let bytes = cache.to_bytes();
        let mut read = LoaderCache::parse(&bytes).unwrap();
        prop_assert_eq!(read.entries.iter().find(|entry| entry.name == ours.name), Some(&ours));
        read.entries.retain(|entry| *entry != ours);
        prop_assert_eq!(read, cache_of(&paths));
    }

    #[test]
    fn preferring_is_a_stable_sort_with_the_new_entries_ahead(
        old in prop::collection::vec("/[ab]/lib[a-c]\\.so\\.(9|10)", 0..20),
        new in prop::collection::vec("/[cd]/lib[a-d]\\.so\\.(9|10)", 0..20),
    ) {
        let mut cache = cache_of(&old);
        cache.prefer(cache_of(&new).entries);
        let together = [&new[..], &old].concat();
        prop_assert_eq!(cache, cache_of(&together));
    }

    #[test]
    fn a_damaged_cache_is_dropped_or_stays_small(
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..6),
        length in 0..400usize,
    ) {
        let mut bytes = cache_of(&["/a/libc.so.6".into(), "/b/libm.so.6".into()]).to_bytes();
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        bytes.truncate(length);
        if let Some(cache) = LoaderCache::parse(&bytes) {
            prop_assert!(cache.to_bytes().len() <= 6 * bytes.len());
        }
    }
}
