//! What an image's environment can and cannot ask for.
