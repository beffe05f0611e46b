// Listed: NCCL 2.28.9, 2.30.4, 2.30.7 and 2.32.3; aws-ofi-nccl 1.20.0 and 1.21.1; libfabric 2.6.0; the TCPXO plugin.

#include "common/variables/names.hpp"

#include <array>

#include <utility>

#include "common/determinism/rules.hpp"
#include "crossdock/environment.hpp"

namespace crossdock::tools {
namespace {

/// Names that share a reader, a prefix and their releases.
struct Family {
  Reader reader;
  std::string_view prefix;
  std::string_view endings;  ///< With spaces between.
  Version absentUpTo{};
  Version absentFrom{};
};

constexpr std::array kFamilies{
    Family{Reader::kNccl, "NCCL_IB_",
           "ADAPTIVE_ROUTING ADDR_FAMILY ADDR_RANGE AR_THRESHOLD DATA_DIRECT DISABLE ECE_ENABLE FIFO_TC "
           "GID_INDEX HCA MERGE_NICS MERGE_VFS MQP_RETRY_ALL MQP_RETRY_CNT MQP_RETRY_SLEEP_MSEC "
           "PCI_RELAXED_ORDERING PKEY QPS_PER_CONNECTION RETRY_CNT RETURN_ASYNC_EVENTS ROCE_VERSION_NUM "
           "ROUTABLE_FLID_GID_INDEX SL SPLIT_DATA_ON_QPS TC TIMEOUT USE_INLINE WARN_RAIL_LOCAL"},
    Family{Reader::kNccl, "NCCL_NET_",
           "DISABLE_INTRA FORCE_FLUSH FORCE_MERGE GDR_C2C GDR_LEVEL GDR_READ MERGE_LEVEL "
           "OPTIONAL_RECV_COMPLETION OVERHEAD PLUGIN PLUGIN_REF_COUNT SHARED_BUFFERS SHARED_COMMS"},
    Family{Reader::kNccl, "NCCL_P2P_",
           "DIRECT_DISABLE DISABLE LEVEL LL_THRESHOLD NET_CHUNKSIZE NVL_CHUNKSIZE PCI_CHUNKSIZE PXN_LEVEL "
           "READ_ENABLE SCHEDULE_GROUP_SIZE USE_CUDA_MEMCPY"},
    Family{Reader::kNccl, "NCCL_SOCKET_",
           "FAMILY IFNAME INLINE MIN_TASKSIZE NTHREADS RCVBUF RETRY_CNT RETRY_SLEEP_MSEC SNDBUF"},
    Family{Reader::kNccl, "NCCL_GIN_", "ENABLE ERROR_QUERY_SEC GDAKI_NIC_HANDLER GDAKI_QP_DEPTH PROXY_QUEUE_SIZE TYPE"},
    Family{Reader::kNccl, "NCCL_GRAPH_", "DUMP_FILE DUMP_FILE_RANK FILE HELPER_DISABLE MIXING_SUPPORT REGISTER"},
    Family{Reader::kNccl, "NCCL_MNNVL_", "CLIQUE_ID ENABLE RAIL_PER_HOST SCATTER_NETS_ENABLE UUID"},
    Family{Reader::kNccl, "NCCL_COMM_", "BLOCKING ID SHRINK_SHARE_RESOURCES SPLIT_SHARE_RESOURCES"},
    Family{Reader::kNccl, "NCCL_DEBUG_", "FILE SUBSYS TIMESTAMP_FORMAT TIMESTAMP_LEVELS"},
    Family{Reader::kNccl, "NCCL_GDRCOPY_", "ENABLE FIFO_ENABLE FLUSH_ENABLE SYNC_ENABLE"},
    Family{Reader::kNccl, "NCCL_",
           "ALGO ALLOC_P2P_NET_LL_BUFFERS BUFFSIZE CGA_CLUSTER_SIZE CHECK_POINTERS CHUNK_SIZE COLLNET_ENABLE "
           "COLLNET_NODE_THRESHOLD CONF_FILE CONNECT_ROUND_MAX_PEERS CROSS_NIC CTA_POLICY CUMEM_ENABLE "
           "CUMEM_HOST_ENABLE DEBUG DMABUF_ENABLE ENV_PLUGIN GDR_FLUSH_DISABLE GROUP_CUDA_STREAM HOSTID "
           "IGNORE_CPU_AFFINITY IGNORE_DISABLED_P2P L1_SHARED_MEMORY_CARVEOUT LAUNCH_MODE LAUNCH_ORDER_IMPLICIT "
           "LAUNCH_RACE_FATAL LEGACY_CUDA_REGISTER LL128_BUFFSIZE LL128_C2C LL128_NTHREADS LL_BUFFSIZE "
           "LOCAL_REGISTER MAX_CTAS MAX_NCHANNELS MAX_NRINGS MAX_P2P_NCHANNELS MEM_SYNC_DOMAIN MIN_CTAS "
           "MIN_NCHANNELS MIN_NRINGS MIN_P2P_NCHANNELS NCHANNELS_PER_NET_PEER NET NETDEVS_POLICY "
           "NSOCKS_PERTHREAD NTHREADS NVB_DISABLE NVB_PRECONNECT NVLINK_UTIL_CENTRIC_SCHED_ENABLE "
           "NVLSTREE_MAX_CHUNKSIZE NVLS_CHUNKSIZE NVLS_ENABLE NVLS_NCHANNELS NVTX_DISABLE OOB_NET_ENABLE "
           "OOB_NET_IFNAME PAT_ENABLE PROFILER_PLUGIN PROGRESS_APPENDOP_FREQ PROTO PROXY_APPEND_BATCH_SIZE "
           "PROXY_CPUSET PROXY_DUMP_SIGNAL PXN_C2C PXN_DISABLE RAS_ADDR RAS_ENABLE RAS_TIMEOUT_FACTOR "
           "REPORT_CONNECT_PROGRESS RUNTIME_CONNECT SET_CPU_STACK_SIZE SET_STACK_SIZE SET_THREAD_NAME "
           "SHM_DISABLE SHM_LOCALITY SINGLE_PROC_MEM_REG_ENABLE SYM_CTAS SYM_KERNEL THREAD_THRESHOLDS "
           "TOPO_DUMP_FILE TOPO_DUMP_FILE_RANK TOPO_FILE TUNER_PLUGIN UID_STAGGER_RATE UID_STAGGER_THRESHOLD "
           "UNPACK_DOUBLE_NCHANNELS WARN_ENABLE_DEBUG_INFO WIN_ENABLE WIN_STRIDE WORK_ARGS_BYTES WORK_FIFO_BYTES"},
    Family{Reader::kNccl,
           "NCCL_IB_RESILIENCY_PORT_",
           "FAILOVER FAILOVER_MAX_ATTEMPTS FAILOVER_PROBE_DELAY RECOVERY RECOVERY_ACK_TIMEOUT "
           "RECOVERY_ALIVE_MSG_BATCH_INTERVAL RECOVERY_ALIVE_MSG_BATCH_SIZE RECOVERY_ALIVE_MSG_SEQUENCE_SIZE "
           "RECOVERY_ALIVE_MSG_TIMEOUT RECOVERY_ATTEMPTS_MAX RECOVERY_START_DELAY",
           {{2, 28, 9}}},
    Family{Reader::kNccl,
           "NCCL_",
           "ALLGATHERV_ENABLE CHECK_MODE DISABLE_MEM_MANAGER ELASTIC_BUFFER_REGISTER ENABLE_VERSION_CHECK "
           "GDAKI_USE_RELIABLE_DB GIN_GDAKI_MAX_DEST_RD_ATOMIC GIN_GDAKI_MAX_QP_RD_ATOMIC GIN_NCONNECTIONS "
           "GIN_PLUGIN GIN_PLUGIN_REF_COUNT IBVERBS_LIB IB_DEVICE_PCI_ORDER IB_OOO_RQ "
           "IB_PREPOST_RECEIVE_WORK_REQUESTS IB_RECEIVER_SIDE_MATCHING_SCHEME IGNORE_COLLNET_MISMATCH "
           "IGNORE_NET_MISMATCH IPC_USE_ABSTRACT_SOCKET LSA_TEAM_SIZE MNNVL_CROSS_CLIQUE MULTI_RANK_GPU_ENABLE "
           "MULTI_SEGMENT_REGISTER NO_CACHE NUM_RMA_CTX P2P_EPOCH_ENABLE P2P_MAX_PEERS P2P_PER_CHANNEL_NET_BW "
           "PARAM_DUMP_ALL RMA_PROXY_DUMP_SIGNAL RMA_PROXY_QUEUE_SIZE SOCKET_POLL_TIMEOUT_MSEC SYM_CE_THRESHOLD "
           "SYM_GIN_KERNELS_ENABLE SYM_NOWIN_ENABLE SYM_REUSE_SYSMEM_HANDLES SYM_TMA_ENABLE",
           {{2, 28, 9}}},
    Family{Reader::kNccl,
           "NCCL_",
           "DEV_API_JIT GIN_IB_TC GRAPH_STREAM_ORDERING IB_QUERY_PORT_SPEED IB_SUBNET_AWARE_ROUTING "
           "IB_SUBNET_PREFIX_LEN NET_MERGE_POLICY RMA_DISABLE RMA_PLUGIN RMA_PLUGIN_REF_COUNT "
           "SHADOW_MEMPOOL_MAX_SIZE SOCKET_MAGIC SYM_RS_GIN_CHUNK_SIZE TOPO_SPLIT_MLOPART",
           {{2, 30, 4}}},
    Family{Reader::kNccl, "NCCL_", "MLOPART_RDMA_ENABLE NET_GDR_MLOPART", {{2, 30, 4}}, {{2, 32, 3}}},
    Family{Reader::kNccl,
           "NCCL_",
           "CE_CHUNK_SIZE CE_COLL_AG_MULTICAST_THRESHOLD CE_INTRA_GPU_MEMCPY_ENABLE CFT_ENABLE DEBUG_LEVELS "
           "DIAGNOSTICS_ECC_THRESHOLD DIAGNOSTICS_IB_BW_TIMEOUT ENQUEUE_REARCH_ENABLE GDAKI_FORCE_MCST "
           "GDRCOPY_USE_INTERNAL_DMABUF GIN_GDAKI_LAG_AWARE_DISABLE GIN_IB_OOO_OPT GIN_PROXY_NTHREADS "
           "GIN_PROXY_POLL_BATCH HIER_CE_COLL_AG_RAIL_RING_ENABLE HIER_CE_COLL_NUM_CTX IB_EVENT_BASED_LB "
           "IB_EVENT_BASED_LB_REMOTE IB_PKEY_VALUE IB_RAIL_POLICY IB_SORT_MERGE_NICS IB_WQE_LATENCY_REPORT "
           "IB_WQE_LATENCY_THRESHOLD_NS NUM_RMA_INT_CTX NVLS_UB_SIZE P2P_PER_CHANNEL_REG_NET_BW "
           "PROGRESS_COUNTERS PROGRESS_COUNTER_MONITOR_POLL_MS PROGRESS_COUNTER_MONITOR_STALE_MS "
           "PROGRESS_COUNTER_MONITOR_STALE_WARN_SEC RMA_EAGER_INIT RMA_IB_WR_BATCHSIZE RMA_MULTI_CTX_THRESHOLD "
           "RUN_DIAGNOSTICS RUN_RAS_DIAGNOSTICS",
           {{2, 30, 7}}},
    Family{Reader::kNccl, "NCCL_", "GIN_COUNTER_POOL_SIZE GIN_NCONTEXTS GIN_SIGNAL_POOL_SIZE", {}, {{2, 30, 4}}},
    Family{Reader::kNccl, "NCCL_", "CREATE_THREAD_CONTEXT SHM_MEMCPY_MODE SHM_USE_CUDA_MEMCPY", {}, {{2, 30, 7}}},
    Family{Reader::kOfiPlugin, "OFI_NCCL_",
           "ABORT_ON_ERROR CM_NUM_RX_BUFFERS CQ_READ_COUNT CQ_SIZE CUDA_FLUSH_ENABLE DISABLE_CLOSE_MESSAGE "
           "DISABLE_DMABUF DISABLE_GDR_REQUIRED_CHECK DISABLE_NATIVE_RDMA_CHECK EAGER_MAX_SIZE EARLY_COMPLETION "
           "ENDPOINT_PER_COMM ERRORCHECK_MUTEX EXCLUDE_TCP_IF FORCE_NUM_RAILS GDR_FLUSH_DISABLE "
           "GIN_CQ_PROCESS_MAX_ITER MIN_STRIPE_SIZE MR_CACHE_DISABLE MR_KEY_SIZE NET_LATENCY NIC_DUP_CONNS "
           "NVTX_TRACE_DIMENSION PLATFORM PROGRESS_MODEL PROTOCOL RDMA_MAX_POSTED_CONTROL_BUFFERS "
           "RDMA_MAX_POSTED_EAGER_BUFFERS RDMA_MIN_POSTED_CONTROL_BUFFERS RDMA_MIN_POSTED_EAGER_BUFFERS "
           "RR_CTRL_MSG SCHED_MAX_SMALL_RR_SIZE SKIP_NICS_WITHOUT_ACCEL_AT_SAME_PCI_LEVEL "
           "TUNER_NET_COMP_OVERHEAD TUNER_NET_LATENCY TUNER_NUM_CHANNELS TUNER_TYPE USE_IPV6_TCP "
           "USE_LOW_LATENCY_TC"},
    Family{Reader::kOfiPlugin, "OFI_NCCL_", "GDAKI_EFA_HW_COUNTER", {{1, 20, 0}}},
    Family{Reader::kOfiPlugin, "OFI_NCCL_", "GIN_STRONG_SIGNAL GIN_TYPE", {}, {{1, 21, 1}}},
    Family{Reader::kLibfabric, "FI_EFA_",
           "CQ_SIZE EFA_CQ_READ_SIZE ENABLE_HIGH_PPS ENABLE_SHM_TRANSFER FORK_SAFE IFACE IMPLICIT_AV_SIZE "
           "INTERNAL_RX_REFILL_THRESHOLD INTER_MAX_GDRCOPY_MESSAGE_SIZE INTER_MAX_MEDIUM_MESSAGE_SIZE "
           "INTER_MIN_READ_MESSAGE_SIZE INTER_MIN_READ_WRITE_SIZE INTER_READ_SEGMENT_SIZE MAX_MEMCPY_SIZE "
           "MAX_TIMEOUT MR_CACHE_ENABLE MR_MAX_CACHED_COUNT MR_MAX_CACHED_SIZE READCOPY_POOL_SIZE RECVWIN_SIZE "
           "RUNT_SIZE RX_COPY_OOO RX_COPY_UNEXP RX_SIZE SHM_AV_SIZE SHM_CQ_READ_SIZE TIMEOUT_INTERVAL TRACK_MR "
           "TX_MIN_CREDITS TX_QUEUE_SIZE TX_SIZE USE_DATA_PATH_DIRECT USE_DEVICE_RDMA USE_HUGE_PAGE USE_HW_CNTR "
           "USE_SM2 USE_UNSOLICITED_WRITE_RECV USE_ZCPY_RX"},
    Family{Reader::kLibfabric, "FI_TCP_",
           "DISABLE_AUTO_PROGRESS FIREWALL_ADDR IFACE IO_URING MAX_INJECT MAX_RX_SIZE MAX_SAVED MAX_SAVED_SIZE "
           "NODELAY PORT_HIGH_RANGE PORT_LOW_RANGE PREFETCH_RBUF_SIZE PROV_NAME RX_SIZE STAGING_SBUF_SIZE "
           "TRACE_MSG TX_SIZE ZEROCOPY_SIZE"},
    Family{Reader::kLibfabric, "FI_SHM_",
           "BUFFER_THRESHOLD DISABLE_CMA MAX_GDRCOPY_SIZE RX_SIZE TX_SIZE USE_DSA_SAR USE_XPMEM"},
    Family{Reader::kLibfabric, "FI_OFI_RXM_",
           "BUFFER_SIZE CM_PROGRESS_INTERVAL COMP_PER_PROGRESS CQ_EQ_FAIRNESS DATA_AUTO_PROGRESS "
           "DEF_TCP_WAIT_OBJ DEF_WAIT_OBJ DETECT_HMEM_IFACE ENABLE_DIRECT_SEND ENABLE_PASSTHRU MSG_RX_SIZE "
           "MSG_TX_SIZE RESCAN RX_SIZE SAR_LIMIT TX_SIZE USE_RNDV_WRITE USE_SRX"},
    Family{Reader::kLibfabric, "FI_",
           "AV_REMOVE_CLEANUP FORK_UNSAFE HMEM HMEM_CUDA_USE_DMABUF HMEM_CUDA_USE_GDRCOPY HMEM_DISABLE_P2P "
           "HMEM_NEURON_USE_DMABUF HMEM_ROCR_USE_DMABUF HMEM_SYNAPSEAI_USE_DMABUF HMEM_ZE_COPY_ENGINE "
           "HMEM_ZE_USE_DMABUF HOOK LOG_INTERVAL LOG_LEVEL LOG_LOCATION LOG_LOCATION_MODE LOG_PROV LOG_SUBSYS "
           "MR_CACHE_MAX_COUNT MR_CACHE_MAX_SIZE MR_CACHE_MONITOR MR_CUDA_CACHE_MONITOR_ENABLED "
           "MR_ROCR_CACHE_MONITOR_ENABLED MR_ZE_CACHE_MONITOR_ENABLED OFFLOAD_COLL_PROVIDER PERF_CNTR "
           "PREFER_SYSCONFIG PROVIDER PROVIDER_PATH ROCR_D2H_THRESHOLD UNIVERSE_SIZE XPMEM_MEMCPY_CHUNKSIZE"},
    Family{Reader::kTcpxoPlugin, "NCCL_FASTRAK_",
           "ALLOW_NIC_SUBSET CACHE_MR CLOSE_SEND_ON_DONE CTRL_DEV DATA_TRANSFER_SLOWNESS_MS "
           "DATA_TRANSFER_TIMEOUT_MS DUMP_COMM_STATS ENABLE ENABLE_CONTROL_CHANNEL ENABLE_HOTPATH_LOGGING "
           "ENABLE_SEND_STATS IFNAME LLCM_DEVICE_DIRECTORY LOG_CONNECTION_INFO NUM_FLOWS "
           "PLUGIN_ACCEPT_TIMEOUT_MS PLUGIN_CONNECT_TIMEOUT_MS RAIL_ALIGNED RXDM_INIT_TIMEOUT "
           "SEND_STATS_INTERVAL SOCKET_IFNAME USE_LLCM USE_SNAP"},
    Family{Reader::kTcpxoPlugin, "NCCL_",
           "LIB_DIR NET_PLUGIN_TELEMETRY_MODE SHIMNET_GUEST_CONFIG_CHECKER_CONFIG_FILE TUNER_CONFIG_PATH"},
    // Images and build scripts describe an installation with these.
    Family{Reader::kOther, "NCCL_", "DIR HOME INCLUDE_DIR INIT_SCRIPT LIBRARY PATH PREFIX ROOT ROOT_DIR VERSION"},
    Family{Reader::kOther, "OFI_NCCL_", "HOME VERSION"},
    // PyTorch's older names for its TORCH_NCCL_ settings.
    Family{Reader::kOther, "NCCL_", "ASYNC_ERROR_HANDLING BLOCKING_WAIT DESYNC_DEBUG ENABLE_TIMING"},
};

constexpr std::array<std::string_view, 17> kOpenFamilies{
    "NCCL_EP_",  "NCCL_INSPECTOR_", "NCCL_PROFILE_", "NCCL_SHARP_",   "NCCL_SHIMNET_", "NCCL_TESTS_",
    "NCCL_UCX_", "FI_CXI_",         "FI_NET_",       "FI_OFI_MRAIL_", "FI_OFI_RXD_",   "FI_OPX_",
    "FI_PSM",    "FI_SOCKETS_",     "FI_UCX_",       "FI_UDP_",       "FI_VERBS_"};

struct Retirement {
  std::string_view names;  ///< With spaces between.
  RetiredName fate;
};

constexpr std::string_view kRemove = "remove it wherever it is set";

constexpr std::array kRetirements{
    Retirement{"OFI_NCCL_GIN_MAX_REQUESTS",
               {"nothing reads it, and the plugin's ring of requests has a fixed size",
                "remove it wherever it is set, and use fewer queue pairs if the ring overflows"}},
    Retirement{
        "OFI_NCCL_GIN_GDAKI",
        {"only development builds of aws-ofi-nccl read it", "remove it, and choose the backend with NCCL_GIN_TYPE"}},
    Retirement{"OFI_NCCL_GDRCOPY_FORCED_PCIE_COPY",
               {"only a patch that was never merged into aws-ofi-nccl reads it", kRemove}},
    Retirement{
        "OFI_NCCL_RDMA_MIN_POSTED_BOUNCE_BUFFERS OFI_NCCL_RDMA_MAX_POSTED_BOUNCE_BUFFERS",
        {"aws-ofi-nccl has dropped it", "set the variables that end in _EAGER_BUFFERS and _CONTROL_BUFFERS instead"}},
    Retirement{"EP_EFA_MAX_QPS EP_EFA_RDMA_GBS", {"the DeepEP patch that read it is gone", kRemove}},
    Retirement{"NCCL_USE_SNAP", {"neither NCCL nor the TCPXO plugin reads it", "set NCCL_FASTRAK_USE_SNAP instead"}},
    Retirement{"NCCL_IB_GDR_LEVEL NCCL_IB_CUDA_SUPPORT", {"NCCL has dropped it", "set NCCL_NET_GDR_LEVEL instead"}},
    Retirement{"NCCL_LL_THRESHOLD NCCL_TREE_THRESHOLD NCCL_SINGLE_RING_THRESHOLD",
               {"NCCL has dropped it", "remove it, or choose with NCCL_PROTO and NCCL_ALGO"}},
    Retirement{"NCCL_CHECKS_DISABLE NCCL_RINGS", {"NCCL has dropped it", kRemove}},
};

}  // namespace

const std::map<std::string, KnownName, std::less<>>& knownNames() {
  static const auto table = [] {
    std::map<std::string, KnownName, std::less<>> names;
    for (const VariableInfo& own : variables()) names.emplace(own.name, KnownName{Reader::kCrossdock});
    for (const Family& family : kFamilies) {
      for (const std::string& ending : splitList(family.endings, ' ')) {
        names.emplace(std::string(family.prefix) + ending,
                      KnownName{family.reader, family.absentUpTo, family.absentFrom});
      }
    }
    for (const VariableRule& rule : variableRules()) names.emplace(rule.name, KnownName{Reader::kOther});
    return names;
  }();
  return table;
}

std::optional<RetiredName> findRetired(std::string_view name) {
  for (const Retirement& retirement : kRetirements) {
    if (listHas(splitList(retirement.names, ' '), name)) return retirement.fate;
  }
  return std::nullopt;
}

std::optional<std::string_view> openFamilyOf(std::string_view name) {
  for (const std::string_view prefix : kOpenFamilies) {
    if (name.starts_with(prefix)) return prefix;
  }
  return std::nullopt;
}

std::optional<Reader> readerOf(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, Reader>, 5> kPrefixes{{{"CROSSDOCK_", Reader::kCrossdock},
                                                                          {"NCCL_FASTRAK_", Reader::kTcpxoPlugin},
                                                                          {"NCCL_", Reader::kNccl},
                                                                          {"OFI_NCCL_", Reader::kOfiPlugin},
                                                                          {"FI_", Reader::kLibfabric}}};
  for (const auto& [prefix, reader] : kPrefixes) {
    if (name.starts_with(prefix)) return reader;
  }
  return std::nullopt;
}

std::string_view nameOf(Reader reader) {
  constexpr std::array<std::string_view, 6> kNames{"Crossdock",        "NCCL",          "aws-ofi-nccl", "libfabric",
                                                   "the TCPXO plugin", "other software"};
  return kNames.at(static_cast<std::size_t>(reader));
}

}  // namespace crossdock::tools
