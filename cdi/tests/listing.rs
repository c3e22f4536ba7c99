use std::fs;
use std::os::unix::fs::MetadataExt;

use gpushim_cdi::listing::list;

#[test]
fn a_folder_is_listed_whole_whatever_its_size() -> anyhow::Result<()> {
    let dir = tempfile::TempDir::new()?;
    assert!(list(dir.path())?.is_empty());
    let mut made = Vec::new();
    for length in 3..=255 {
        let name = ".".repeat(length);
        made.push((
            name.clone().into(),
            fs::File::create(dir.path().join(name))?.metadata()?.ino(),
        ));
    }
    let mut listed: Vec<_> =
        list(dir.path())?.into_iter().map(|entry| (entry.name, entry.inode)).collect();
    listed.sort();
    assert_eq!(listed, made);
    assert!(list(&dir.path().join("...")).is_err());
    Ok(())
}
