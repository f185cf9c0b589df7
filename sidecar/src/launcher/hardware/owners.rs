//! Which ranks use which GPU. Pure.

use std::collections::{BTreeMap, BTreeSet};

use rankwarden_protocol::Rank;

use super::nvml::Gpu;

/// What one attempt has shown. GPUs go by their place in NVML's list.
#[derive(Default)]
pub struct GpuOwners {
    /// The rank of each process that has been seen on a GPU. A fault may end it before it is reported.
    ranks: BTreeMap<u32, Rank>,
    /// The last processes on each GPU that has had any.
    users: BTreeMap<usize, Vec<u32>>,
}

/// What decides whether ranks can be taken to have the GPUs in order.
#[derive(Clone, Default)]
pub struct GpuVisibility {
    /// Whether we have the host's process ids, as the driver does.
    pub is_host: bool,
    /// `CUDA_VISIBLE_DEVICES`.
    pub visible: Option<String>,
}

impl GpuOwners {
    /// Takes in the GPUs' users, and each rank's processes.
    pub fn update(&mut self, gpus: &[Gpu], processes: &[(Rank, Vec<u32>)]) {
        for (index, gpu) in gpus.iter().enumerate().filter(|(_, gpu)| !gpu.users.is_empty()) {
            self.users.insert(index, gpu.users.clone());
            for (rank, pids) in processes {
                let users = pids.iter().filter(|pid| gpu.users.contains(pid));
                self.ranks.extend(users.map(|pid| (*pid, *rank)));
            }
        }
    }

    /// The owners of each GPU, among `ranks`.
    pub fn of_each(&self, gpus: &[Gpu], ranks: &[Rank], around: &GpuVisibility) -> Vec<Vec<Rank>> {
        if self.go_in_order(gpus, ranks, around) {
            return ranks.iter().map(|rank| vec![*rank]).collect();
        }
        let of = |index| {
            let users = self.users.get(&index).into_iter().flatten();
            let ranks: BTreeSet<_> = users.filter_map(|pid| self.ranks.get(pid).copied()).collect();
            Vec::from_iter(ranks)
        };
        (0..gpus.len()).map(of).collect()
    }

    /// In a container the driver's process ids may mean nothing. There, with one GPU for each rank,
    /// they are taken to go in order, unless anything shows that a GPU is not the job's.
    fn go_in_order(&self, gpus: &[Gpu], ranks: &[Rank], around: &GpuVisibility) -> bool {
        let ids_are_comparable = around.is_host || !self.ranks.is_empty();
        let all: Vec<_> = (0..gpus.len()).map(|index| index.to_string()).collect();
        let sees_all =
            around.visible.as_ref().is_none_or(|it| it.split(',').map(str::trim).eq(&all));
        // Some drivers list no process at all in a container.
        let is_spare =
            |index: usize| !self.users.contains_key(&index) && gpus[index].lost_at.is_none();
        let has_spare = !self.users.is_empty() && (0..gpus.len()).any(is_spare);
        ranks.len() == gpus.len() && !ids_are_comparable && sees_all && !has_spare
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpus(users: &[&[u32]]) -> Vec<Gpu> {
        users.iter().map(|users| Gpu { users: users.to_vec(), ..Gpu::default() }).collect()
    }

    fn owners(users: &[&[u32]], around: &GpuVisibility) -> Vec<Vec<Rank>> {
        let mut owners = GpuOwners::default();
        owners.update(&gpus(users), &[(8, vec![100, 101]), (9, vec![200])]);
        owners.of_each(&gpus(users), &[8, 9], around)
    }

    #[test]
    fn a_gpu_belongs_to_its_last_users_even_after_they_have_died() {
        let (mut owners, around) = (GpuOwners::default(), GpuVisibility::default());
        owners.update(&gpus(&[&[200], &[101]]), &[(8, vec![100, 101]), (9, vec![200])]);
        let later = gpus(&[&[200], &[]]);
        owners.update(&later, &[(8, vec![]), (9, vec![])]);
        assert_eq!(owners.of_each(&later, &[8, 9], &around), [[9], [8]]);
        let taken = gpus(&[&[200], &[31_337]]);
        owners.update(&taken, &[]);
        assert_eq!(owners.of_each(&taken, &[8, 9], &around), [vec![9], vec![]]);
    }

    #[test]
    fn in_a_container_ranks_have_the_gpus_in_order() {
        for visible in [None, Some("0,1".into())] {
            let around = GpuVisibility { is_host: false, visible };
            assert_eq!(owners(&[&[31_337], &[31_338]], &around), [[8], [9]]);
            assert_eq!(owners(&[&[], &[]], &around), [[8], [9]]);
        }
    }

    #[test]
    fn a_gpu_that_may_be_another_jobs_has_no_owner() {
        let container = GpuVisibility::default();
        let host = GpuVisibility { is_host: true, visible: None };
        let hidden =
            |visible: &str| GpuVisibility { is_host: false, visible: Some(visible.into()) };
        let foreign: &[&[u32]] = &[&[31_337], &[31_338]];
        for (case, users, around) in [
            ("on the host", foreign, host),
            ("one is hidden", foreign, hidden("0")),
            ("all are hidden", foreign, hidden("")),
            ("ours share the other", &[&[100, 200], &[31_338]], container.clone()),
            ("the other is spare", &[&[], &[31_338]], container.clone()),
            ("more GPUs than ranks", &[&[31_337], &[31_338], &[31_339]], container),
        ] {
            assert!(owners(users, &around)[1].is_empty(), "{case}");
        }
    }
}
