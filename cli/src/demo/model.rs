//! A network with one hidden layer that learns `x * y + x / 2`.
//!
//! A batch follows from the step and the rank, and all arithmetic is exactly rounded, so a resumed
//! run ends with the very same bits.

const HIDDEN: usize = 32;
/// For each hidden unit: two input weights, a bias and an output weight.
pub const WEIGHTS: usize = HIDDEN * 4;
const BATCH: usize = 32;
pub const LEARNING_RATE: f32 = 0.05;

pub fn initial_weights() -> Vec<f32> {
    random(u64::MAX).take(WEIGHTS).map(|value| value / 2.0).collect()
}

/// The gradient on one rank's batch, followed by the loss.
pub fn gradient(weights: &[f32], step: u64, rank: u32) -> Vec<f32> {
    let (units, _) = weights.as_chunks::<4>();
    let mut gradient = vec![0.0; WEIGHTS + 1];
    let inputs: Vec<_> = random(step << 32 | u64::from(rank)).take(2 * BATCH).collect();
    for &[x, y] in inputs.as_chunks::<2>().0 {
        let activation = |[wx, wy, bias, _]: [f32; 4]| (wx * x + wy * y + bias).max(0.0);
        let error =
            units.iter().map(|unit| activation(*unit) * unit[3]).sum::<f32>() - (x * y + x / 2.0);
        let slope = 2.0 * error / BATCH as f32;
        for (unit, sums) in
            units.iter().zip(gradient.chunks_mut(4)).filter(|(unit, _)| activation(**unit) > 0.0)
        {
            let parts = [unit[3] * x, unit[3] * y, unit[3], activation(*unit)];
            sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += slope * part);
        }
        gradient[WEIGHTS] += error * error / BATCH as f32;
    }
    gradient
}

/// Numbers between -1 and 1, from a linear congruential generator.
fn random(seed: u64) -> impl Iterator<Item = f32> {
    let next = |state: &u64| {
        Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407))
    };
    std::iter::successors(Some(seed), next)
        .skip(2)
        .map(|state| (state >> 40) as f32 / (1 << 23) as f32 - 1.0)
}
