//! The size of the container's `/dev/shm`.

use super::draft::Draft;

/// The engines' default of 64 MB, as each of them spells it.
const DEFAULT_SIZES: [&str; 3] = ["size=67108864", "size=65536k", "size=64m"];

/// NCCL passes data between processes through `/dev/shm`, and fails at the default size. A size that
/// the user chose is kept.
pub fn grow(draft: &mut Draft) {
    let shm = draft.container.bundle.mount_at("/dev/shm").filter(|shm| shm.is_new_tmpfs());
    let size = shm.and_then(|shm| shm.options.iter().rfind(|option| option.starts_with("size=")));
    if size.is_some_and(|size| DEFAULT_SIZES.contains(&&*size.to_ascii_lowercase())) {
        draft.plan.shm_size = Some("50%".into());
        draft.note("/dev/shm", "may grow to half the memory, as NCCL needs more than 64 MB");
    }
}
