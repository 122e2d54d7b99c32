//! The launches of `kernels/linear/warpgroup.cuh`.

use super::division::Cut;
use super::{Device, Division, Input, KIB, Problem, TILE_FEATURES};
use crate::params;
use crate::weight::{BLOCK_ROWS, Family};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Warpgroup {
    pub division: Division,
    /// The rows that a tile takes, which may be fewer than it has room for.
    pub patch_tokens: u32,
    pub input: Input,
    /// The columns of a step.
    pub columns: u32,
    /// The bytes of a step's weights.
    pub weight_bytes: u32,
    /// The blocks on one multiprocessor.
    pub resident: u32,
    /// The blocks that share their input, or in a split those that share a tile.
    pub cluster: u32,
    pub stages: u32,
    pub stages_in_flight: u32,
    pub shared_bytes: u32,
    pub is_regular: bool,
    pub is_read_once: bool,
}

impl Warpgroup {
    pub const TOKEN_TILES: [u32; 5] = [16, 32, 64, 128, 256];
    pub(super) const STATIC_BYTES: u32 = KIB;
    /// The narrowest tile that can be cut within a block.
    pub(super) const FOLDING_TOKENS: u32 = 128;
    const MAX_STAGES: u32 = 16;
    const STAGING_BYTES: u32 = 32 * KIB;
    /// What small tiles take of a multiprocessor.
    const SMALL_TILE_BYTES: u32 = 200 * KIB;
    /// A ring of 4-bit codes is long enough with this, which lets attention start beside a lone block.
    const NARROW_RING_BYTES: u32 = 122 * KIB;
    /// A multiprocessor's share of the memory's bandwidth times its latency. A product starts with no
    /// more, since the loads of the kernel before it queue behind these; prefetching its weights into L2
    /// is slower for the same reason. Once the ring is full it doubles, to keep memory busy when only
    /// some blocks have tiles left.
    const BYTES_IN_FLIGHT: u32 = 32 * KIB;

    /// The fastest of the plans that are possible.
    pub(super) fn choose(device: Device, problem: Problem) -> Self {
        let whole = |tokens| Self::whole(device, problem, tokens, problem.rows.div_ceil(tokens));
        let widest = if problem.is_regular { 256 } else { 128 };
        let widest = problem.rows.next_power_of_two().clamp(16, widest);
        let widths = Self::TOKEN_TILES.into_iter().rev().filter(|&tokens| tokens <= widest);
        // Each small tile unpacks its weights again, which pays only if it fills the GPU.
        let narrowest =
            if problem.feature_tiles() < device.multiprocessors { 16 } else { widest.min(64) };
        let splits = widths.clone().filter(|&tokens| tokens >= narrowest);
        let splits = splits.flat_map(|tokens| whole(tokens).splits(device, problem));
        let can_run = |plan: &Self| {
            plan.division.cut == Cut::None || plan.division.tokens >= Self::FOLDING_TOKENS
        };
        let narrowed = (widest == 256).then(|| Self::narrowed(device, problem)).flatten();
        let plans = widths.map(whole).filter(can_run).chain(narrowed).chain(splits);
        plans
            .min_by_key(|plan| plan.cycles(device, problem))
            .unwrap_or_else(|| whole(Self::FOLDING_TOKENS))
    }

    /// The widest tile, three quarters full. That may fill the last wave, which the whole one would leave idle.
    fn narrowed(device: Device, problem: Problem) -> Option<Self> {
        const TOKENS: u32 = 192;
        let plan = Self::whole(device, problem, 256, problem.rows.div_ceil(TOKENS));
        let gains = problem.rows > 256 && Family::of(problem.packing).skips_missing_tokens();
        gains.then_some(Self { patch_tokens: TOKENS, ..plan })
    }

    /// Blocks take whole tiles in turn.
    pub(super) fn whole(device: Device, problem: Problem, tokens: u32, token_tiles: u32) -> Self {
        let Problem { packing, input, is_regular, .. } = problem;
        // An odd tile leaves its neighbour with nothing to multiply, and in BF16 with a slow copy.
        let feature_tiles = problem.feature_tiles();
        let can_pair =
            feature_tiles.is_multiple_of(2) || (feature_tiles > 32 && !packing.is_bf16());
        let cluster = if tokens == 256 && can_pair { 2 } else { 1 };
        let tiles = feature_tiles.next_multiple_of(cluster).saturating_mul(token_tiles);
        let places = device.multiprocessors / cluster * cluster * resident_blocks(problem, tokens);
        let family = Family::of(packing);
        let is_narrow = family.is_four_bit() || family.is_five_or_six_bit();
        let is_long = input != Input::Bf16 || (is_narrow && tokens < 256);
        let columns = if is_long { params::SCALED_COLUMNS } else { 64 };
        let division = Division::whole(tokens, tiles, problem.columns.div_ceil(columns), places);
        Self {
            division: division.within(device, problem),
            patch_tokens: tokens,
            input,
            columns,
            weight_bytes: packing.bytes(columns) * (TILE_FEATURES / BLOCK_ROWS),
            resident: 0,
            cluster,
            stages: 0,
            stages_in_flight: 0,
            shared_bytes: 0,
            is_regular,
            // A band's tiles read each weight together. Its input then stays in the L2 cache, which saves
            // the power that limits a long product.
            is_read_once: token_tiles == 1
                || (tokens == 256 && token_tiles <= Division::BAND_TILES),
        }
        .with_ring(device, problem)
    }

    /// The same tiles split among all places, or each in equal parts.
    fn splits(self, device: Device, problem: Problem) -> impl Iterator<Item = Self> {
        let Division { tokens, tiles, tile_steps, .. } = self.division;
        let resident = resident_blocks(problem, tokens);
        let places = (1..=resident).map(move |it| device.multiprocessors * it);
        let most = (device.multiprocessors * resident / tiles).min(Division::MAX_PARTS);
        let aligned = (2..=most).filter(move |&parts| tile_steps.is_multiple_of(parts));
        let divisions = (aligned.map(move |parts| tiles * parts).chain(places))
            .filter_map(move |blocks| self.division.across(device, problem, blocks));
        // Before a norm, the launch that adds the parts is nearly free. Pairs read more slowly than lone blocks, which
        // costs a few rows of wide values more than that launch.
        let gains = !problem.is_normed && (problem.packing.bits <= 8 || problem.rows > 16);
        let can_join = tokens < Self::FOLDING_TOKENS && gains;
        divisions
            .map(move |division| {
                let is_halved = division.is_aligned() && division.blocks == 2 * division.tiles;
                let cluster = if can_join && is_halved { 2 } else { 1 };
                Self { division, cluster, is_read_once: problem.rows <= tokens, ..self }
                    .with_ring(device, problem)
            })
            .filter(|plan| plan.stages >= 2)
    }

    /// Whether pairs of blocks each have half of a tile, and add those up themselves.
    pub fn joins_halves(&self) -> bool {
        self.division.is_across_blocks() && self.cluster == 2
    }

    /// The shared memory behind the ring.
    fn spare_bytes(&self) -> u32 {
        match self.joins_halves() {
            true => self.division.tokens * TILE_FEATURES * size_of::<f32>() as u32,
            false => u32::from(self.is_staged()) * Self::STAGING_BYTES,
        }
    }

    fn with_ring(self, device: Device, problem: Problem) -> Self {
        let Division { tokens, blocks, .. } = self.division;
        let resident =
            blocks.div_ceil(device.multiprocessors).min(resident_blocks(problem, tokens));
        let budget = match tokens {
            ..=32 if resident == 1 && problem.packing.bits == 4 => Self::NARROW_RING_BYTES,
            ..=64 => Self::SMALL_TILE_BYTES,
            _ => device.shared_bytes,
        };
        let staging = self.spare_bytes();
        let scale_bytes = if self.input == Input::ScaledSteps { (tokens + 4) * 4 } else { 0 };
        let stage_bytes =
            (self.weight_bytes + scale_bytes).next_multiple_of(KIB) + tokens * self.token_bytes();
        let stages = (budget / resident - Self::STATIC_BYTES - staging) / stage_bytes;
        let stages = stages.min(Self::MAX_STAGES);
        let in_flight = (Self::BYTES_IN_FLIGHT / resident).div_ceil(self.weight_bytes);
        let stages_in_flight = if tokens == 256 { stages } else { in_flight.min(stages) };
        let shared_bytes = (stages * stage_bytes + staging).max(device.least_bytes(resident));
        Self { resident, stages, stages_in_flight, shared_bytes, ..self }
    }

    /// The bytes of one token's input in a step.
    pub fn token_bytes(&self) -> u32 {
        self.columns * self.input.bytes()
    }

    /// The further stages that may be in flight once the ring has been filled: as many again.
    pub fn later_in_flight(&self) -> u32 {
        self.stages_in_flight.min(self.stages - self.stages_in_flight)
    }

    pub fn threads(&self) -> u32 {
        if self.division.tokens == 256 { 384 } else { 320 }
    }

    /// The rows of one bulk copy of the input.
    pub fn box_tokens(&self) -> u32 {
        if self.division.tokens == 256 { 64 } else { self.division.tokens }
    }

    /// Whether the output leaves through shared memory.
    pub fn is_staged(&self) -> bool {
        self.is_regular && self.division.tokens >= 128 && !self.division.is_across_blocks()
    }
}

/// The blocks that a multiprocessor may hold. Unpacking has latencies that only a second one can
/// hide, where there are registers for it. The stages of compact weights are too large to halve a ring
/// that has more than a few rows.
fn resident_blocks(problem: Problem, tokens: u32) -> u32 {
    let can_pair = match Family::of(problem.packing) {
        Family::Bf16 => false,
        Family::Compact => problem.rows <= 16,
        family => tokens <= if family.is_four_bit() { 64 } else { 32 },
    };
    if can_pair && problem.input == Input::Bf16 { 2 } else { 1 }
}
