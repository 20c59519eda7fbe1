-- The ports that have worked, each with the best that it has done.
CREATE TABLE working_ports (
    -- As last seen. Two rows can have one name, since devices are numbered again when one is lost.
    port TEXT NOT NULL,
    node_guid INTEGER,
    pci_address TEXT,
    -- The board and the link layer.
    hardware TEXT NOT NULL,
    rate_mbps INTEGER,
    pcie_lanes INTEGER,
    -- Megatransfers a second.
    pcie_speed INTEGER,
    -- Of a bond, the most members that have had a link at once.
    members INTEGER NOT NULL
) STRICT;
