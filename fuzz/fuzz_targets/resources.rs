//! Any text is refused, or gives resources that print as text that gives them again.

#![no_main]

use ringshard::resources::Resources;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (first, second) = text.split_once('|').unwrap_or((text, ""));
    let (Ok(a), Ok(b)) = (first.parse::<Resources>(), second.parse::<Resources>()) else { return };
    assert!(!a.contains(&b) || (&a - &b).checked_add(&b).unwrap() == a);
    let sum = a.checked_add(&b).ok().inspect(|sum| assert!(sum.contains(&a) && sum.contains(&b)));
    for resources in [Some(&a - &b), Some(a), sum].into_iter().flatten() {
        assert_eq!(resources.to_string().parse::<Resources>().unwrap(), resources);
    }
});
